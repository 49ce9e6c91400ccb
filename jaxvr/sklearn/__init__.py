"""Linear models with scikit-learn's interface, parameter names and scaling.

Besides its own parameters, each estimator takes these:

- `fit_intercept`: whether to fit a constant term, which is never penalised.
- `tol`: the relative error of the coefficients, in the norm of the Hessian. Its square is the `tol`
  of `jaxvr.solve`. The default polishes the answer until rounding is all that is left.
- `max_iter`: the most epochs; 500 if None.
- `solver`: a jaxvr method, such as `jaxvr.saga()`. Any string selects the default method.
- `random_state`: seeds the batches. With None the seed is fixed, so fits repeat.
- `warm_start`: whether `fit` starts from the last fit's coefficients.
- `verbose`: whether to show a progress bar from the start.

`copy_X`, `n_jobs`, `precompute` and `selection` are accepted where scikit-learn has them, and have
no effect.
"""

from jaxvr import extras

extras.require("sklearn", "sklearn")

from jaxvr.sklearn.classification import LogisticRegression  # noqa: E402
from jaxvr.sklearn.cross_validation import LogisticRegressionCV  # noqa: E402
from jaxvr.sklearn.glm import GammaRegressor, PoissonRegressor, TweedieRegressor  # noqa: E402
from jaxvr.sklearn.regression import ElasticNet, Lasso, LinearRegression, Ridge  # noqa: E402
from jaxvr.sklearn.regression_cv import ElasticNetCV, LassoCV, RidgeCV  # noqa: E402

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "Ridge",
    "RidgeCV",
    "TweedieRegressor",
]
