# NumPy types its arithmetic as Any, and casts would clutter code that students read.
# mypy: disable-error-code="no-any-return"

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="full", app_title="Gradient boosting playground")

with app.setup:
    import marimo as mo
    import numpy as np

    import slopewood as sw
    from slopewood.playground.layout import CREDITS, prose, section, title
    from slopewood.playground.lesson import LineLesson, PlaneLesson
    from slopewood.playground.page import LinePage, PageWidget, PlanePage


@app.cell(hide_code=True)
def _() -> None:
    title(r"""
    # Gradient boosting, one tree at a time

    Each small tree corrects the ones before it. Press **Play**, or
    [start on a line](#boosting-on-a-line).
    """)
    return


@app.cell(hide_code=True, expand_output=True)
def _() -> None:
    _lesson = PlaneLesson(
        sigmoid, log_loss, derivatives, true_class, make_points, rotate, boost, outputs
    )
    mo.output.replace(PageWidget(PlanePage(_lesson), use_url=True))
    return


@app.cell(hide_code=True)
def _() -> None:
    section(
        r"""
        ## 1. Margin, probability and loss

        The model gives each point one number, its raw score or **margin** $F$: the sum of the
        trees' outputs. Positive means orange, negative means blue, and the size is the confidence.
        The sigmoid turns a margin into the probability of orange, which is the colour of the map:

        $$p = \frac{1}{1 + e^{-F}}$$

        **Log loss** charges $-\log$ of the probability given to the true label $y$, which is 0
        or 1. In terms of the margin:

        $$L = \log(1 + e^{F}) - yF$$

        A confident right answer is nearly free, and a confident wrong one costs without limit.
        Scrub to stage 0: with no trees every margin is 0, every $p$ is one half, and both losses
        are $\log 2 \approx 0.693$. A model above that line is worse than tossing a coin.
        """,
        sigmoid,
        log_loss,
    )
    return


@app.function
def sigmoid(margin: np.ndarray) -> np.ndarray:
    # Equal to 1 / (1 + exp(-margin)), and cannot overflow.
    return 0.5 + 0.5 * np.tanh(margin / 2)


@app.function
def log_loss(y: np.ndarray, margin: np.ndarray) -> float:
    # logaddexp(0, m) is log(1 + exp(m)) without overflow.
    return float(np.mean(np.logaddexp(0, margin) - y * margin))


@app.cell(hide_code=True)
def _() -> None:
    section(
        r"""
        ## 2. Gradient steps and Newton steps

        Each point tells the next tree two things. Its **gradient** $g = p - y$ says how its loss
        changes as its margin rises; the big dots on the map have big gradients. Its **Hessian**
        $h = p(1-p)$ says how fast that gradient changes. Hover over a point to read both.

        A leaf moves the margins of all its points by one amount $w$. With $G$ and $H$ the sums
        over those points, the loss changes by about $Gw + \tfrac12 (H + \lambda) w^2$, where
        $\lambda$ is a small penalty on large steps. That parabola is lowest at

        $$w = -\frac{G}{H + \lambda}$$

        and there it has fallen by half the leaf's **score**, $G^2 / (H + \lambda)$. A tree tries
        every split and keeps the one with the largest **gain**: the scores of the two halves, less
        the score of the whole. The diagram above does this sum for any split you choose. A leaf
        needs $H \ge 1$ (`min_child_weight`), because dividing by a tiny $H$ gives a huge step.

        That is a **Newton** step. Switch it off and every $h$ is 1, so $H$ counts points and the
        leaf holds their average of $y - p$: a plain **gradient** step. The true $h$ is at most
        $\tfrac14$, so the plain step is at most a quarter as long.
        """,
        derivatives,
    )
    return


@app.function
def derivatives(y: np.ndarray, margin: np.ndarray, newton: bool) -> tuple[np.ndarray, np.ndarray]:
    p = sigmoid(margin)
    grad = p - y
    hess = p * (1 - p) if newton else np.ones_like(p)
    return grad, hess


@app.cell(hide_code=True)
def _() -> None:
    section(
        r"""
        ## 3. The data

        Points fall evenly on a square and a rule colours them. Some labels are then flipped, and
        last of all the square is turned. A tree can only ask whether $x_1$ (across) or $x_2$ (up)
        is below a threshold, so it divides the plane into upright boxes. Most of these rules make
        that awkward.

        The trees learn from 400 **training** points, the ones you see. Another 1,500
        **validation** points come from the same rule with a separate seed. Their labels are used
        for the score and for nothing else, so the validation loss tells you how the model does on
        points it has never met.

        The flips cannot be predicted, so even a model that knew the rule and the noise level would
        have a loss. The chart gives that loss as **true rule**, computed from the points in use. It
        changes with the seed, because some samples get more flips than others. A training loss
        well below it means that the trees are fitting the noise in this sample: **overfitting**.
        """,
        true_class,
        make_points,
        rotate,
    )
    return


@app.function
def true_class(dataset: str, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
    r = np.hypot(x1, x2)
    rules = {
        "xor": x1 * x2 > 0,
        "circle": r**2 < 0.5,
        "rings": np.sin(3 * np.pi * r) > 0,
        "stripes": np.sin(3 * np.pi * x1) > 0,
        "spiral": np.sin(2 * np.arctan2(x2, x1) + 7 * r) > 0,
        "wave": x2 > 0.35 * np.sin(3 * np.pi * x1),
    }
    return rules[dataset]


@app.function
def make_points(
    dataset: str, n_points: int, noise: float, seed: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, size=(n_points, 2))
    flipped = rng.random(n_points) < noise
    y = true_class(dataset, X[:, 0], X[:, 1]) ^ flipped
    return X, y.astype(float)


@app.function
def rotate(X: np.ndarray, angle: float) -> np.ndarray:
    if angle == 0:
        return X
    cos, sin = np.cos(angle), np.sin(angle)
    return X @ np.array([[cos, sin], [-sin, cos]])


@app.cell(hide_code=True)
def _() -> None:
    section(
        r"""
        ## 4. The loop

        Boosting repeats three steps: work out $g$ and $h$ at the current margins, grow one tree on
        them, and add a fraction of it to the margins.

        $$F_m = F_{m-1} + \eta \cdot \mathrm{tree}_m$$

        The **learning rate** $\eta$ is that fraction. Short steps need more trees, but leave later
        trees room to correct earlier ones. No tree changes once it is grown, so the model at stage
        10 is just the first ten trees of the model at stage 40. That is why the stage slider never
        has to fit anything.

        **Subsample** shows each tree a random share of the points, so that the trees do not all
        chase the same flipped label. **Rotate each tree** turns the plane by a fresh angle before
        a tree sees it, and by the same angle whenever that tree predicts. Its boxes come out
        tilted, and many tilted boxes make a curve.

        With **linear leaves** each box holds a tilted plane in place of one number. Choose *Both*
        under *Leaves* to see the two models side by side.

        This code is what drew the pictures above. Run `slopewood playground --edit` to change it
        and watch them follow.
        """,
        boost,
        outputs,
    )
    return


@app.function
def boost(
    X: np.ndarray,
    y: np.ndarray,
    *,
    trees: int,
    depth: int,
    learning_rate: float,
    subsample: float,
    newton: bool,
    rotate_trees: bool,
    linear: bool,
    seed: list[int],
) -> list[tuple[float, "sw.BoostRegressor"]]:
    rng = np.random.default_rng(seed)
    margin = np.zeros(len(y))
    ensemble = []
    for _ in range(trees):
        angle = rng.uniform(0, 2 * np.pi) * rotate_trees
        turned = rotate(X, angle)
        tree = sw.BoostRegressor(
            loss=lambda y, F: derivatives(y, F, newton),
            n_estimators=1,
            max_depth=depth,
            learning_rate=learning_rate,
            subsample=subsample,
            linear_leaves=linear,
            splits="exact",
            reg_lambda=1e-6,
            min_child_weight=1,
            min_samples_leaf=1,
            random_state=int(rng.integers(2**31)),
            n_jobs=1,
            verbose=False,
        ).fit(turned, y, start_margin=margin)
        margin = tree.predict_margin(turned, start_margin=margin)
        ensemble.append((angle, tree))
    return ensemble


@app.function
def outputs(ensemble: list[tuple[float, "sw.BoostRegressor"]], X: np.ndarray) -> np.ndarray:
    # One row for each tree, with the learning rate included.
    rows = []
    for angle, tree in ensemble:
        turned = rotate(X, angle)
        rows.append(tree.predict_margin(turned, start_margin=0.0))
    return np.array(rows)


@app.cell(hide_code=True)
def _() -> None:
    prose(r"""
    ## Boosting on a line

    With one input and squared error you can see the whole algorithm. The model starts as the mean
    of $y$. What it still gets wrong at each point is the **residual**; the **next tree** is fitted
    to the residuals; and the model is the **running sum** of the trees so far. Go to stage 0, step
    forward, and watch the lower curve get added to the upper one.
    """)
    return


@app.cell(hide_code=True, expand_output=True)
def _() -> None:
    mo.output.replace(PageWidget(LinePage(LineLesson(make_line, boost_line)), use_url=True))
    return


@app.cell(hide_code=True)
def _() -> None:
    section(
        r"""
        ## 5. Where the data run out

        For the loss $\tfrac12 (F - y)^2$ the gradient is $F - y$ and the Hessian is 1, so the leaf
        formula of section 2 gives the average residual. It is the same algorithm.

        Constant leaves build a staircase. Linear leaves follow a slope with far fewer trees, but a
        slope also applies where there are no data. Switch the guard off and drag the outlier. A
        leaf with a few close points can get a very steep line, and in the shaded zone there is no
        residual to pull it back.

        The **guard** does two things. It shrinks a slope that rests on few points, and it holds a
        leaf's output level beyond the first and last point that the leaf saw. The fit keeps its
        slopes where there are data, and stays flat where there are none.
        """,
        make_line,
        boost_line,
    )
    return


@app.function
def make_line(outlier_x: float, outlier_y: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(3)
    x = np.linspace(1, 7.5, 80) + rng.uniform(-0.03, 0.03, 80)
    y = 0.6 * x + 1.2 * np.sin(1.4 * x) + rng.normal(0, 0.15, 80)
    return np.append(x, outlier_x), np.append(y, outlier_y)


@app.function
def boost_line(
    x: np.ndarray,
    y: np.ndarray,
    at: np.ndarray,
    *,
    trees: int,
    depth: int,
    learning_rate: float,
    linear: bool,
    guard: bool,
) -> np.ndarray:
    # One row of predictions for each stage, from the mean on.
    start = y.mean()
    model = sw.BoostRegressor(
        loss="squared",
        n_estimators=trees,
        max_depth=depth,
        learning_rate=learning_rate,
        linear_leaves=linear,
        linear_guard=guard or not linear,
        splits="exact",
        reg_lambda=1e-6,
        min_samples_leaf=3,
        n_jobs=1,
        verbose=False,
    ).fit(x[:, None], y, start_margin=start)
    stages = model.staged_predict(at[:, None], start_margin=start)
    return np.array([np.full(len(at), start), *stages])


@app.cell(hide_code=True)
def _() -> None:
    prose("---\n\n" + CREDITS)
    return


if __name__ == "__main__":
    app.run()
