"""The wire format of protocol buffers, which suffices to take an ONNX file apart.

The `onnx` package would parse and copy all the weights twice more, and double the import time.
"""

from collections.abc import Iterator, Sequence

_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTE_COUNTS = {1: 8, 5: 4}
_MAX_FIELD_NUMBER = 2**29 - 1
_MAX_VARINT_BYTES = 10

type Chunk = bytes | memoryview


class WireFormatError(ValueError):
    """The bytes are not a complete message."""


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise WireFormatError("an integer is incomplete")


def iter_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the payload of each field, without copying."""
    offset = 0
    while offset < len(message):
        tag, start = _read_varint(message, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(message, start)
            offset = start + length
        elif wire_type == _VARINT:
            _, offset = _read_varint(message, start)
        elif wire_type in _FIXED_BYTE_COUNTS:
            offset = start + _FIXED_BYTE_COUNTS[wire_type]
        else:
            raise WireFormatError(f"a field has the unknown wire type {wire_type}")
        if not 1 <= number <= _MAX_FIELD_NUMBER:
            raise WireFormatError(f"a field has the invalid number {number}")
        if offset > len(message):
            raise WireFormatError(f"{offset - len(message):,} bytes of a field are missing")
        yield number, message[start:offset]


def list_payloads(message: memoryview, number: int) -> list[memoryview]:
    """Return each occurrence of the field `number`."""
    return [payload for field_number, payload in iter_fields(message) if field_number == number]


def read_string(message: memoryview, number: int) -> str:
    """Return the string field `number`. Its last occurrence wins, and its default is empty."""
    payloads = list_payloads(message, number)
    return str(payloads[-1], "utf-8", "replace") if payloads else ""


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        value, low_bits = divmod(value, 0x80)
        encoded.append(low_bits | 0x80)
    return bytes([*encoded, value])


def encode_field(number: int, payload: Sequence[Chunk]) -> list[Chunk]:
    """Return the chunks of a length-delimited field, whose content is the joined `payload`."""
    tag = _encode_varint(8 * number + _LENGTH_DELIMITED)
    return [tag, _encode_varint(sum(map(len, payload))), *payload]
