"""GDAL's no-data tag, which both the TIFF and the Pillow decoder read."""

NODATA_TAG = 42113


def parse_nodata(text: str | None) -> float | None:
    """Parse GDAL's no-data tag, which some locales write with a decimal comma."""
    if not text or not text.strip():
        return None
    return float(text.replace(",", "."))
