"""Digit classification."""

from data import split_mnist
from measuring import time_call
from results import record_result

from sksegment import CNNDigitClassifier


def benchmark_mnist() -> None:
    train, test = split_mnist()
    model, seconds = time_call(CNNDigitClassifier(random_state=0).fit, *train)
    figures = {"accuracy": model.score(*test), "s to fit": seconds}
    record_result("MNIST, ``CNNDigitClassifier``", figures)
