"""stdlib/pragmatics.cog against plain numpy, on simulated inputs."""

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import minimize_scalar
from test_theories import format_matrix, format_table

import cogspec

for_each_seed = pytest.mark.parametrize("seed", range(4))
STATES, WORDS = [f"s{index}" for index in range(5)], [f"u{index}" for index in range(4)]


def normalize_weights(weights, axis):
    total = weights.sum(axis, keepdims=True)
    return weights / np.where(total > 0, total, 1)


def compute_listener(speaker, prior):
    return normalize_weights(speaker * prior[:, None], 0)


def compute_speaker(listener, alpha, cost):
    return normalize_weights((listener * np.exp(-cost)) ** alpha, 1)


class RandomGame:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.meaning = (rng.uniform(0.1, 1, (5, 4)) * ((rng.random((5, 4)) < 0.5) | np.eye(5, 4, dtype=bool))).round(2)
        self.meaning[4, 0] = 1
        self.prior, self.cost, self.alpha = rng.integers(1, 9, 5), rng.random(4).round(2), rng.integers(5, 30) / 10

    def load_spec(self, text):
        return cogspec.loads(
            f"use pragmatics\nparam alpha = {self.alpha} in 0..10\n"
            + format_matrix("features", "meaning", STATES, WORDS, self.meaning)
            + format_matrix("features", "given", ["only"], STATES + WORDS, [[*self.prior, *self.cost]])
            + "let prior[s in rows(meaning)] = given[only, s]\nlet cost[u in columns(meaning)] = given[only, u]\n"
            + text
        )


@for_each_seed
def test_rsa_matches_numpy_at_each_depth(seed):
    game = RandomGame(seed)
    spec = game.load_spec("""
        factor depth in 1..3
        rsa game(meaning, alpha, depth, prior, cost)
        query literal = game.literal with depth = 1
        query speaker = game.speaker
        query listener = game.listener
    """)
    listener = compute_listener(game.meaning, game.prior)
    assert spec.run("literal").values == approx(listener.T.ravel())
    speakers, listeners = (spec.run(name).values.reshape(3, -1) for name in ("speaker", "listener"))
    for depth in range(3):
        speaker = compute_speaker(listener, game.alpha, game.cost)
        listener = compute_listener(speaker, game.prior)
        assert speakers[depth] == approx(speaker.ravel())
        assert listeners[depth] == approx(listener.T.ravel())


@for_each_seed
@pytest.mark.parametrize("depth", [1, 2])
def test_threshold_rsa_matches_numpy(seed, depth):
    game = RandomGame(seed)
    spec = game.load_spec(f"""
        set cuts = {{0, 0.3, 0.6, 0.9}}
        let is_true[s in rows(meaning), t in cuts, u in columns(meaning)] = meaning[s, u] > t
        let cut_prior[t in cuts] = 1 + t
        threshold_rsa game(is_true, cuts, alpha, {depth}, prior, cost, cut_prior)
        query threshold = game.threshold
        query speaker = game.speaker
        query listener = game.listener
    """)
    cuts = [0, 0.3, 0.6, 0.9]
    joint = np.array(
        [(1 + t) * compute_speaker(compute_listener(game.meaning > t, game.prior), game.alpha, game.cost) for t in cuts]
    )
    speaker = (
        joint.sum(0)
        if depth == 1
        else compute_speaker(compute_listener(joint.sum(0), game.prior), game.alpha, game.cost)
    )
    assert spec.run("threshold").values == approx(
        normalize_weights(np.einsum("tsu,s->ut", joint, game.prior), 1).ravel()
    )
    assert spec.run("speaker").values == approx(normalize_weights(speaker, 1).ravel())
    assert spec.run("listener").values == approx(compute_listener(speaker, game.prior).T.ravel())


@for_each_seed
@pytest.mark.parametrize(("options", "steps", "alpha"), [("depth: 3", 3, 2), ("tolerance: 1e-13", 2000, 0.8)])
def test_pedagogical_sampling_matches_numpy(seed, options, steps, alpha):
    game = RandomGame(seed)
    spec = game.load_spec(f"""
        pedagogical_sampling lesson(meaning, {alpha}, prior, {options})
        query naive = lesson.naive
        query teacher = lesson.teacher
        query learner = lesson.learner
    """)
    teacher = normalize_weights(game.meaning, 1)
    assert spec.run("naive").values == approx(compute_listener(teacher, game.prior).T.ravel())
    for _ in range(steps):
        teacher = compute_speaker(compute_listener(teacher, game.prior), alpha, 0)
    assert spec.run("teacher").values == approx(teacher.ravel())
    assert spec.run("learner").values == approx(compute_listener(teacher, game.prior).T.ravel())


def test_listener_interprets_an_utterance_whose_probability_underflows():
    spec = cogspec.loads("""
        use pragmatics
        features meaning {
          a: only_a, either
          b: only_b, either
        }
        rsa game(meaning, alpha: 100, depth: 20)
        pedagogical_sampling lesson(meaning, alpha: 2000)
        claim symmetric = abs(game.listener[either, a] - 0.5) + abs(lesson.learner[either, a] - 0.5) < 1e-9
    """)
    assert spec.run("symmetric").ok


@pytest.mark.parametrize(
    ("arguments", "query", "message"),
    [
        ("meaning", "listener[never, a]", "never is impossible"),
        ("meaning", "speaker[b, word]", "nothing can be said of b"),
        ("-1 * meaning", "listener[word, a]", "negative"),
        ("meaning, depth: 0", "listener[word, a]", "`depth`"),
        ("meaning, depth: 1.5", "listener[word, a]", "`depth`"),
    ],
)
def test_rsa_rejects_undefined_cases(arguments, query, message):
    text = f"use pragmatics\nfeatures meaning {{\na: word, never 0\nb:\n}}\nrsa game({arguments})\n"
    with pytest.raises(cogspec.SpecError, match=message):
        cogspec.loads(f"{text}query q = game.{query}").run("q")


def test_rsa_fit_finds_the_maximum_of_the_numpy_likelihood():
    game = RandomGame(0)

    def predict(alpha):
        first = compute_listener(
            compute_speaker(compute_listener(game.meaning, game.prior), alpha, game.cost), game.prior
        )
        return compute_listener(compute_speaker(first, alpha, game.cost), game.prior)

    words = game.rng.integers(4, size=300)
    states = [game.rng.choice(5, p=predict(1.5)[:, word]) for word in words]
    table = format_table("d", ["word", "choice"], [(WORDS[u], STATES[s]) for u, s in zip(words, states, strict=True)])
    spec = game.load_spec(
        f"{table}rsa game(meaning, alpha, 2, prior, cost)\nfit f = d.choice ~ game.interpretation(d.word)"
    )
    expected = minimize_scalar(lambda alpha: -np.log(predict(alpha)[states, words]).sum(), bounds=(0.1, 5))
    assert spec.run("f").rows[0]["estimates"]["alpha"] == approx(expected.x, abs=1e-3)
