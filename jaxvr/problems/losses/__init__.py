"""Losses of a linear model's predictions z, with their derivatives, for all rows at once."""

from jaxvr.problems.losses.amounts import Gamma, Squared, Tweedie
from jaxvr.problems.losses.base import ESCAPING, Custom, Likelihood, Loss
from jaxvr.problems.losses.classes import Binomial, Logistic, Multinomial
from jaxvr.problems.losses.counts import NegativeBinomial, Poisson, SoftplusPoisson

__all__ = [
    "ESCAPING",
    "Binomial",
    "Custom",
    "Gamma",
    "Likelihood",
    "Logistic",
    "Loss",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "SoftplusPoisson",
    "Squared",
    "Tweedie",
]
