"""Fits, and the commands around them, on simulated data."""

import itertools
import math
import random
from functools import partial
from importlib.resources import files

from case import Case, Job, format_csv, make_case

import cogspec


def read_example_model(name: str) -> str:
    """Return the example spec `name`, up to its first fit."""
    return files("cogspec.specs").joinpath(name).read_text("utf-8").partition("\nfit ")[0] + "\n"


def make_testimony_job(participant_count: int, *command: str) -> Job:
    """Return a fit of three parameters for each participant, who makes 20 choices in each of twelve conditions."""
    rng, model = random.Random(0), read_example_model("testimony_fit.cog")
    header = ["subject", "experiment", "condition", "phase", "n", "endorsed"]
    predict = cogspec.loads(model.partition("\ntable ")[0]).function("choice")
    rows = []
    for subject in range(participant_count):
        probabilities = predict(**{name: rng.uniform(0.6, 0.95) for name in ("rho", "tau", "kappa")})
        for cell, probability in zip(predict.rows, probabilities, strict=True):
            rows.append((subject, *cell["at"].values(), 20, sum(rng.random() < probability for _ in range(20))))
    fit = (
        "let three = choice with gamma = 0.4, epsilon = 0.01, eta = 0.93, delta = 0.1\n"
        "fit each = people.endorsed ~ binomial(people.n, three) by people.subject\n"
    )
    return Job(model + fit, {"testimony_simulated_counts.csv": format_csv(header, rows)}, command or ("run",))


def make_rescorla_wagner_job(participant_count: int, trial_count: int, *command: str) -> Job:
    """Return a Rescorla-Wagner fit by participant, with a different trial sequence for each participant."""
    rng, rows = random.Random(0), []
    for participant in range(participant_count):
        rate, a, b = rng.uniform(0.05, 0.6), 0.0, 0.0
        for _ in range(trial_count):
            has_a, has_b = rng.choice([(1, 0), (0, 1), (1, 1)])
            food, expected = int(rng.random() < (0.8 if has_a else 0.2)), has_a * a + has_b * b
            rows.append((participant, has_a, has_b, food, round(rng.gauss(expected, 0.1), 3)))
            a, b = a + rate * (food - expected) * has_a, b + rate * (food - expected) * has_b
    fit = "fit each = trials.rating ~ normal(expected, noise) by trials.participant\n"
    data = {"learner_simulated_ratings.csv": format_csv(["participant", "A", "B", "food", "rating"], rows)}
    return Job(read_example_model("learner_fit.cog") + fit, data, command or ("run",))


GO_NO_GO = """table d = "trials.csv"
param lapse = 0.1
param rate = 0.2
param go_bias = 0 in -10..10
param pavlovian_bias = 0 in -10..10
param sensitivity = 3 in 0..50
def update(value, t, is_updated) = value + is_updated * rate * (sensitivity * rows(d)[t].outcome - value)
let V[t in 0..size(d), c in 1..4] = if t = 0 then 0 else update(V[t - 1, c], t, rows(d)[t].cue = c)
let Q[t in 0..size(d), c in 1..4, a in 0..1] = if t = 0 then 0 else
  update(Q[t - 1, c, a], t, rows(d)[t].cue = c and rows(d)[t].go = a)
let n = position(d) - 1
let weight = Q[n, d.cue, 1] - Q[n, d.cue, 0] + go_bias + pavlovian_bias * V[n, d.cue]
fit each = d.go ~ bernoulli(lapse / 2 + (1 - lapse) * logistic(weight)) by d.subject
"""


def make_go_no_go_job(subject_count: int, trial_count: int) -> Job:
    """Return a fit of five parameters for each subject of a simulated go/no-go task with gains and losses."""
    rng, rows = random.Random(0), []
    for subject in range(subject_count):
        rate, sensitivity, bias = rng.uniform(0.05, 0.4), rng.uniform(2, 8), rng.uniform(0, 0.5)
        cue_values, action_values = [0.0] * 4, [[0.0, 0.0] for _ in range(4)]
        for _ in range(trial_count):
            cue = rng.randrange(4)
            weight = action_values[cue][1] - action_values[cue][0] + 0.3 + bias * cue_values[cue]
            go = int(rng.random() < 0.025 + 0.95 / (1 + math.exp(-weight)))
            outcome = int(rng.random() < (0.8 if go == cue % 2 else 0.2)) - cue // 2
            cue_values[cue] += rate * (sensitivity * outcome - cue_values[cue])
            action_values[cue][go] += rate * (sensitivity * outcome - action_values[cue][go])
            rows.append((subject, cue + 1, go, outcome))
    return Job(GO_NO_GO, {"trials.csv": format_csv(["subject", "cue", "go", "outcome"], rows)})


def make_item_response_job(item_count: int) -> Job:
    """Return a logistic fit with one parameter for each item, and a shared slope."""
    rng, items, rows = random.Random(0), range(item_count), []
    for item in items:
        easiness = rng.gauss()
        abilities = [round(rng.gauss(), 2) for _ in range(20)]
        rows += [(item, x, int(rng.random() < 1 / (1 + math.exp(-easiness - x)))) for x in abilities]
    spec = "".join(f"param b{item} = 0 in -5..5\n" for item in items) + 'table d = "responses.csv"\n'
    spec += "let easiness = cases(d.item) {\n" + "".join(f"  {item}: b{item}\n" for item in items) + "}\n"
    spec += "param slope = 0.5 in -3..3\nfit all = d.correct ~ bernoulli(logistic(easiness + slope * d.ability))\n"
    return Job(spec, {"responses.csv": format_csv(["item", "ability", "correct"], rows)})


SIMILARITY_COVERAGE = """use induction
param alpha = 0.5
param base = 10 in -100..100
param slope = 50 in 0..200
param noise = 20 in 1..100
table members = "members.csv"
category thing = members.domain, members.kind
similarity judged = "similarity.csv"
table argument = "arguments.csv"
table d = "ratings.csv"
let strength = similarity_coverage(split(argument.premises, "|"), argument.conclusion, judged, thing, alpha)
fit all = d.rating ~ normal(base + slope * strength, noise)
"""


def make_similarity_coverage_job(count: int) -> Job:
    """Return a fit to `count` ratings in the design of Han et al.'s (2024) Experiment 2: three domains of 24 kinds."""
    rng = random.Random(0)
    domains = {domain: [f"{domain}{index}" for index in range(24)] for domain in ("bird", "mammal", "vehicle")}
    pairs = [pair for kinds in domains.values() for pair in itertools.combinations(kinds, 2)]
    similarity = {frozenset(pair): round(rng.random(), 3) for pair in pairs}
    arguments, means = [], []
    for number in range(count // 18):
        domain, kinds = rng.choice(list(domains.items()))
        conclusion, *premises = rng.sample(kinds, rng.randint(2, 3))
        arguments.append((number, "|".join(premises), domain if rng.random() < 0.3 else conclusion))
        means.append(20 + 60 * max(similarity[frozenset((premise, conclusion))] for premise in premises))
    argument_indices = rng.choices(range(len(arguments)), k=count)
    tables = {
        "members.csv": format_csv(
            ["domain", "kind"], [(domain, kind) for domain in domains for kind in domains[domain]]
        ),
        "similarity.csv": format_csv(
            ["one", "other", "value"], [(*pair, similarity[frozenset(pair)]) for pair in pairs]
        ),
        "arguments.csv": format_csv(["number", "premises", "conclusion"], arguments),
        "ratings.csv": format_csv(
            ["argument", "rating"], [(index, round(rng.gauss(means[index], 20))) for index in argument_indices]
        ),
    }
    return Job(SIMILARITY_COVERAGE, tables)


def make_bandit_recovery_job(simulation_count: int) -> Job:
    """Return the recovery of Wilson & Collins' five models, each simulated in a closed loop for 1,000 trials."""
    design = format_csv(["trial", "choice", "reward"], [(trial, "", "") for trial in range(1, 1001)])
    fits = "random", "win_stay", "rescorla_wagner", "kernel", "rescorla_wagner_kernel"
    spec = files("cogspec.specs").joinpath("bandit_models.cog").read_text("utf-8")
    return Job(spec, {"bandit_simulated_choices.csv": design}, ("recover", *fits, "--times", str(simulation_count)))


def make_shared_job(participant_count: int) -> Job:
    """Return a fit of a bandit learner on 100 trials each, with individual rates and two shared parameters."""
    rng, rows = random.Random(0), []
    for subject in range(participant_count):
        rate, values = rng.uniform(0.1, 0.6), [0.5, 0.5]
        for _ in range(100):
            choice = int(rng.random() < 0.03 + 0.94 / (1 + math.exp(-5 * (values[1] - values[0]))))
            reward = int(rng.random() < (0.3, 0.7)[choice])
            values[choice] += rate * (reward - values[choice])
            rows.append((subject, choice + 1, reward))
    spec = """use reinforcement
param rate = 0.3
param gain = 3 in 0..30
param lapse = 0.05 in 0..0.5
table d = "choices.csv"
let q = delta_rule(d, {1, 2}, d.choice, d.reward, rate, initial: 0.5)
let second = lapse / 2 + (1 - lapse) * logistic(gain * (q[2] - q[1]))
fit f = (d.choice = 2) ~ bernoulli(second) by d.subject shared gain, lapse
"""
    return Job(spec, {"choices.csv": format_csv(["subject", "choice", "reward"], rows)})


def make_plate_job(item_count: int) -> Job:
    """Return a fit of a plate with one success probability for each item."""
    rng = random.Random(0)
    rows = [(item, rng.binomialvariate(20, rng.uniform(0.1, 0.9))) for item in range(1, item_count + 1)]
    spec = f'param p[i in 1..{item_count}] = 0.5\ntable d = "hits.csv"\nfit f = d.hits ~ binomial(20, p[d.item])\n'
    return Job(spec, {"hits.csv": format_csv(["item", "hits"], rows)})


CASES = [
    make_case("fit two shared parameters, 100 and 1,000 participants", make_shared_job, 100, 1000),
    make_case("fit a plate of 100 and 1,000 parameters", make_plate_job, 100, 1000),
    Case("fit testimony by participant", partial(make_testimony_job, 20), partial(make_testimony_job, 200)),
    Case(
        "fit Rescorla-Wagner by participant",
        partial(make_rescorla_wagner_job, 10, 200),
        partial(make_rescorla_wagner_job, 100, 200),
    ),
    Case("fit go/no-go by participant", partial(make_go_no_go_job, 10, 240), partial(make_go_no_go_job, 100, 240)),
    *(
        Case(
            f"fit a learner on {count:,} and {10 * count:,} trials",
            partial(make_rescorla_wagner_job, 10, count),
            partial(make_rescorla_wagner_job, 10, 10 * count),
        )
        for count in (200, 2000)
    ),
    make_case("fit 50 and 500 parameters", make_item_response_job, 50, 500),
    Case(
        "fit similarity-coverage",
        partial(make_similarity_coverage_job, 2074),
        partial(make_similarity_coverage_job, 20_740),
    ),
    make_case("intervals", make_testimony_job, 5, 50, "run", "--intervals"),
    make_case("folds", make_testimony_job, 5, 50, "run", "--folds", "6"),
    make_case("simulate", make_testimony_job, 5, 50, "simulate", "each", "--participants", "1000"),
    make_case("recover", make_testimony_job, 5, 50, "recover", "each"),
    make_case("recover five learners", make_bandit_recovery_job, 10, 100),
]
