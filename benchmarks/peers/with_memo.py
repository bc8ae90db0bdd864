"""The workloads in memo, which compiles enumeration to JAX. All arithmetic is in float64, as in cogspec."""

# ruff: noqa: F821
# memo parses the bodies of its functions, so their names are not Python's.

import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import Measurement, run_workload, time_call, time_fastest_call, time_sweep
from jax import Array
from memo import memo
from scoring import maximize_log_likelihood

jax.config.update("jax_enable_x64", True)
warnings.filterwarnings("ignore", "memo works best")  # models are local so that a workload compiles only its own
jax.devices()  # the backend starts before timing does

BATCH_SIZE = 100
DEMONSTRATIONS = (((2, 6), (2, 3)), ((0, 6), (6, 6)))  # successes and trials, by experiment and block
Bit = np.arange(2)
Phase = np.arange(3)
Item = np.arange(1, 301)


def get_strength(is_strong: Array, rho: Array) -> Array:
    return jnp.where(is_strong, rho, 1 - rho)


def compute_demo_likelihood(is_strong: Array, rho: Array, experiment: Array, block: Array) -> Array:
    """Return the likelihood of the demonstration of `block` in `experiment`, up to a constant."""
    w = get_strength(is_strong, rho)
    first, second = (jnp.where(block, *(w**k * (1 - w) ** (n - k) for k, n in (b, a))) for a, b in DEMONSTRATIONS)
    return jnp.where(experiment, second, first)


def compute_claim_likelihood(
    is_expert: Array, is_calibrated: Array, is_correct: Array, is_sure: Array, epsilon: Array, delta: Array, tau: Array
) -> Array:
    """Return the probability of one statement, marginalized over the informant's knowledge of that block."""
    p_knows = jnp.where(is_expert, tau, 1 - tau)
    p_confidence = jnp.where(is_calibrated, jnp.where(is_sure, 1 - delta, delta), 0.5)
    p_statement = jnp.where(is_correct, 1 - epsilon, epsilon)
    return p_knows * p_statement * p_confidence + (1 - p_knows) * (1 - p_confidence) / 2


def make_joint_model() -> Callable[..., Array]:
    """Return the testimony model as one joint distribution, the form that compiles fastest."""

    @memo
    def choice[x: Bit, naive: Bit, phase: Phase](rho, gamma, epsilon, delta, tau, kappa, eta):
        child: knows(x, naive, phase)
        child: thinks[
            world : given(g in Bit, wpp=kappa if g else 1 - kappa),
            world : given(s in Bit, wpp=eta if s else 1 - eta),
            world : given(a in Bit, wpp=gamma if a else 1 - gamma),
            world : given(b in Bit, wpp=gamma if b else 1 - gamma),
            world : given(c in Bit, wpp=gamma if c else 1 - gamma),
            world : given(d in Bit, wpp=gamma if d else 1 - gamma),
        ]
        child: observes_event(
            wpp=compute_claim_likelihood(world.g, world.s, world.a, 1 - naive, epsilon, delta, tau)
            * compute_claim_likelihood(world.g, world.s, 1 - world.b, 1 - naive, epsilon, delta, tau)
            * (
                compute_demo_likelihood(world.a, rho, x, 0) * compute_demo_likelihood(world.b, rho, x, 1)
                if phase > 0
                else 1
            )
            * (compute_claim_likelihood(world.g, world.s, world.c, 1, epsilon, delta, tau) if phase == 2 else 1)
            * (compute_claim_likelihood(world.g, world.s, 1 - world.d, 1, epsilon, delta, tau) if phase == 2 else 1)
        )
        return child[
            1
            / (
                1
                + E[get_strength(world.d if phase == 2 else world.b, rho)]
                / E[get_strength(world.c if phase == 2 else world.a, rho)]
            )
        ]

    return lambda *point: choice(*point).ravel()


def make_factored_model() -> Callable[..., Array]:
    """Return the testimony model factored by block given the informant's traits, the form that runs fastest."""

    @memo
    def demonstrated[g: Bit, s: Bit, x: Bit, naive: Bit](rho, gamma, epsilon, delta, tau, block):
        world: given(a in Bit, wpp=gamma if a else 1 - gamma)
        return E[
            compute_claim_likelihood(g, s, world.a != block, 1 - naive, epsilon, delta, tau)
            * compute_demo_likelihood(world.a, rho, x, block)
        ]
        return E[
            compute_claim_likelihood(g, s, world.a != block, 1 - naive, epsilon, delta, tau)
            * compute_demo_likelihood(world.a, rho, x, block)
            * get_strength(world.a, rho)
        ]

    @memo
    def undemonstrated[g: Bit, s: Bit, naive: Bit](rho, gamma, epsilon, delta, tau, block):
        world: given(a in Bit, wpp=gamma if a else 1 - gamma)
        return E[compute_claim_likelihood(g, s, world.a != block, 1 - naive, epsilon, delta, tau)]
        return E[
            compute_claim_likelihood(g, s, world.a != block, 1 - naive, epsilon, delta, tau)
            * get_strength(world.a, rho)
        ]

    def compute_choice(weight: Array, a: Array, b: Array) -> Array:
        terms = weight * a[1] * b[0], weight * a[0] * b[1]
        first, second = (t[0, 0] + t[0, 1] + t[1, 0] + t[1, 1] for t in terms)
        return jnp.broadcast_to(first / (first + second), (2, 2))

    def predict(point: Array) -> Array:
        *shared, kappa, eta = point
        prior = jnp.outer(jnp.array([1 - kappa, kappa]), jnp.array([1 - eta, eta]))[..., None, None]
        a, b = (demonstrated(*shared, block) for block in (0, 1))
        c, d = (undemonstrated(*shared, block)[..., None, :] for block in (0, 1))
        generalization = compute_choice(prior * a[0] * b[0], c[..., :1], d[..., :1])
        return jnp.stack([compute_choice(prior, c, d), compute_choice(prior, a, b), generalization], -1).ravel()

    return predict


def compile_linearization(predict: Callable[..., Array]) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """Return a function that maps `predict` and its Jacobian over rows, padded to `BATCH_SIZE` to compile once."""
    evaluate_batch = jax.jit(jax.vmap(jax.jacfwd(lambda *row: (predict(*row),) * 2, has_aux=True)))

    def linearize(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_count = len(arrays[0])
        padded = [np.resize(array, (-(-row_count // BATCH_SIZE), BATCH_SIZE, array.shape[1])) for array in arrays]
        jacobians, values = zip(*(evaluate_batch(*batch) for batch in zip(*padded, strict=True)), strict=True)
        return np.concatenate(values)[:row_count], np.concatenate(jacobians)[:row_count]

    return linearize


def measure_sweep() -> Measurement:
    predict = jax.jit(jax.vmap(make_factored_model()))
    return time_sweep(lambda points: np.concatenate([predict(chunk) for chunk in np.split(points, 25)]))


def fit_testimony() -> float:
    """Return the maximum log likelihood over each subject's rho, tau and kappa, from five starting points."""
    table = np.loadtxt("people.csv", int, delimiter=",", skiprows=1, usecols=(4, 5))
    counts, predict = table[:, 1].reshape(-1, 12), make_joint_model()
    linearize = compile_linearization(lambda x: predict(x[0], 0.4, 0.01, 0.1, x[1], x[2], 0.93))
    starts = np.random.default_rng(0).uniform(0.05, 0.95, (len(counts), 5, 3))
    starts[:, :3] = [[0.91, 0.91, 0.74], [0.8, 0.97, 0.97], [0.8, 0.97, 0.03]]
    return maximize_log_likelihood(lambda points, _: linearize(points), starts, counts, int(table[0, 0]))


def fit_learners() -> float:
    """Return the maximum log likelihood from four starting points, in plain JAX: no variable is latent."""
    table = np.loadtxt("trials.csv", int, delimiter=",", skiprows=1)
    _, arms, rewards = table.T.reshape(3, table[-1, 0], -1)
    choices = arms - 1

    def predict(x: Array, choices: Array, rewards: Array) -> Array:
        alpha, beta = x[0], 20 * x[1]

        def update_values(values: Array, trial: tuple[Array, Array]) -> tuple[Array, Array]:
            choice, reward = trial
            return values + alpha * jnp.array([1 - choice, choice]) * (reward - values), values[1] - values[0]

        return jax.nn.sigmoid(beta * jax.lax.scan(update_values, jnp.full(2, 0.5), (choices, rewards))[1])

    linearize = compile_linearization(predict)
    starts = np.random.default_rng(0).uniform([0.05, 0.02], [0.95, 0.5], (len(choices), 4, 2))
    return maximize_log_likelihood(lambda x, rows: linearize(x, choices[rows], rewards[rows]), starts, choices, 1)


@memo  # a recursive model must be global
def listener[u: Item, r: Item](beta, t):
    hearer: thinks[
        speaker : given(r in Item, wpp=1),
        speaker : chooses(u in Item, wpp=(r % u == 0) * (1 if t == 0 else exp(beta * listener[u, r](beta, t - 1)))),
    ]
    hearer: observes[speaker.u] is u
    hearer: knows(r)
    return hearer[Pr[speaker.r == r]]


def measure_rsa() -> Measurement:
    return time_fastest_call(jax.jit(lambda beta: listener(beta, 10)[1, 1]), np.load("betas.npy").tolist())


def filter_outcomes() -> Array:
    """Return the posterior after each trial, by scanning one memo update over the outcomes."""

    @memo
    def posterior(prior, outcome):
        observer: thinks[world : given(good in Bit, wpp=prior if good else 1 - prior)]
        observer: observes_event(wpp=0.8 if world.good == outcome else 0.2)
        return observer[Pr[world.good == 1]]

    def update_belief(prior: Array, outcome: Array) -> tuple[Array, Array]:
        belief = posterior(prior, outcome)
        return 0.9 * belief + 0.1 * (1 - belief), belief

    outcomes = np.loadtxt("outcomes.csv", int, delimiter=",", skiprows=1, usecols=1)
    return jax.jit(lambda xs: jax.lax.scan(update_belief, np.float64(0.5), xs)[1])(outcomes)


if __name__ == "__main__":
    run_workload(
        sweep=measure_sweep,
        fit_each=partial(time_call, fit_testimony),
        learners=partial(time_call, fit_learners),
        rsa=measure_rsa,
        filtering=partial(time_call, filter_outcomes),
    )
