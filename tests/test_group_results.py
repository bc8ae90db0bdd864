"""A fit as a table, random-effects model selection, and folds by column."""

import numpy as np
import pandas
import pytest
from pytest import approx
from scipy import integrate, special, stats

import cogspec
from cogspec.analysis.fitting.comparison.random_effects import select_models
from cogspec.cli.main import main
from cogspec.cli.repl.completion import find_completions

SPEC = """
param mu = 0 in -20..20
table d = "d.csv"
table people = "people.csv"
fit each = d.y ~ normal(mu, 1) by d.subject
fit null = each with mu = 0
fit cells = d.y ~ normal(mu, 1) by d.subject, d.block
fit pooled = d.y ~ normal(mu, 1)
"""
SUBJECTS = ["s3", "s1", "s4", "s2"]
Y = np.random.default_rng(0).normal(np.array([0, 2, 3, -4])[:, None], 1, (4, 6))  # simulated
MEANS, AGES = Y.mean(axis=1), np.array([30, 25, 61, 40])
TRIALS = pandas.DataFrame({"subject": np.repeat(SUBJECTS, 6), "block": [1, 1, 2, 2, 3, 3] * 4, "y": Y.ravel()})
PEOPLE = pandas.DataFrame({"subject": ["s9", *SUBJECTS[::-1]], "age": [99, *AGES[::-1]]})
BIC_GAINS = 6 * MEANS**2 - np.log(6)


def load_spec(text="", trials=TRIALS, people=PEOPLE):
    return cogspec.loads(SPEC + text, tables={"d": trials, "people": people})


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("each.mu", MEANS),
        ("sd(each.mu over each)", [MEANS.std(ddof=1)]),
        ("median(each.mu over each where each.mu > -2)", [np.median(MEANS[:3])]),
        ("mean(row.mu for row in each) + size(each)", [MEANS.mean() + 4]),
        ("each.mu - pooled.mu", MEANS - Y.mean()),
        ("null.bic - each.bic", BIC_GAINS),
        ("mean(null.bic - each.bic over each)", [BIC_GAINS.mean()]),
        ("mean(null.bic - each.bic over null)", [BIC_GAINS.mean()]),
        ("mean(cells.mu over cells by cells.block)", Y.reshape(4, 3, 2).mean(axis=(0, 2))),
        ("max(cells.mu - each.mu over cells)", [(Y.reshape(4, 3, 2).mean(axis=2) - MEANS[:, None]).max()]),
        ("correlation(each.mu, people.age over each)", [np.corrcoef(MEANS, AGES)[0, 1]]),
        ("correlation(each.mu, people.age over people)", [np.corrcoef(MEANS, AGES)[0, 1]]),
        ("mean(each.mu over each where people.age > 35)", [MEANS[2:].mean()]),
        ("correlation(each.mu, mean(d.y over d by d.subject) over each)", [1]),
        ("d.y - each.mu", (Y - MEANS[:, None]).ravel()),
        ("mean((d.y - each.mu)^2 over d by d.subject)", Y.var(axis=1)),
        ("mean((mu with each) over each)", [MEANS.mean()]),
        ("each.n * n", [6, 12] * 4),
    ],
)
def test_fit_is_a_table(expression, expected):
    result = load_spec(f"query q = {expression}\nfactor n in 1..2").run("q")
    assert result.values == approx(np.array(expected), abs=1e-5)


def test_fit_table_rows_are_labelled_by_key_and_omit_unscored_groups():
    spec = load_spec("query q = each.mu", TRIALS.assign(y=TRIALS.y.mask(TRIALS.subject == "s1")))
    assert [row["at"] for row in spec.run("q").rows] == [{"subject": name} for name in ("s3", "s4", "s2")]


def test_fit_table_joins_a_table_named_after_its_key():
    rows = "\n".join(f"{name}, {age}" for name, age in sorted(zip(SUBJECTS, AGES, strict=True)))
    for table in ("each", "subject"):
        spec = load_spec(f"table subject {{\nid, age\n{rows}\n}}\nquery q = mean(each.mu * subject.age over {table})")
        assert spec.run("q").values == approx([np.mean(MEANS * AGES)], abs=1e-4)


def test_fit_table_reports_an_unmatched_participant():
    with pytest.raises(cogspec.SpecError, match="`people` has no row for subject = s3"):
        load_spec("query q = mean(each.mu * people.age over each)", people=PEOPLE[:-1]).run("q")


def test_fit_cannot_read_a_fit_table():
    with pytest.raises(cogspec.SpecError, match="can't read the fit `each` as a table"):
        load_spec("fit f = d.y ~ normal(each.mu, 1)").run("f")


def test_completion_lists_the_columns_of_a_fit():
    assert find_completions(load_spec(), "each.")[1] == ["subject", "mu", "loglik", "n", "free", "aic", "bic"]


def test_compare_counts_wins_among_fits_with_the_same_groups():
    each, null, pooled = load_spec("compare each, null, pooled").run("compare").rows
    assert (each["wins"], null["wins"]) == ((BIC_GAINS > 0).sum(), (BIC_GAINS < 0).sum())
    assert each["frequency"] + null["frequency"] == approx(1) == each["pxp"] + null["pxp"]
    assert each["pxp"] > 0.5 and "wins" not in pooled


def test_equal_fits_tie():
    rows = load_spec("fit same = d.y ~ normal(-mu, 1) by d.subject\ncompare each, same").run("compare").rows
    assert [(row["wins"], row["pxp"]) for row in rows] == [(0, approx(0.5, abs=1e-5))] * 2


def test_model_selection_is_exact_for_decisive_evidence():
    """Each group's model is then known, so the posterior is Dirichlet and the variational bound is tight."""
    counts = np.array([9, 4, 2])
    selection, alphas = select_models(200 * np.eye(3).repeat(counts, axis=0)), counts + 1
    evidence = np.exp(special.gammaln(alphas).sum() - special.gammaln(18) + special.gammaln(3))
    risk = 3.0**-15 / (3.0**-15 + evidence)
    exceedance = [
        integrate.quad(
            lambda x, k=k: stats.gamma.pdf(x, alphas[k]) * special.gammainc(np.delete(alphas, k), x).prod(), 0, 99
        )[0]
        for k in range(3)
    ]
    assert selection.frequencies == approx(alphas / 18) and selection.omnibus_risk == approx(risk)
    assert selection.protected_exceedance == approx((1 - risk) * np.array(exceedance) + risk / 3, abs=1e-7)


def test_model_selection_approximates_the_integral_over_frequencies():
    log_evidence = np.random.default_rng(1).normal([3, 0], 4, (30, 2))
    grid = (np.arange(2000) + 0.5) / 2000
    likelihoods = (np.exp(log_evidence) @ [grid, 1 - grid]).prod(axis=0)
    frequency = select_models(log_evidence).frequencies[0]
    assert frequency == approx(np.average(grid, weights=likelihoods), abs=0.01)


@pytest.mark.parametrize(("frequency", "low", "high"), [(0.5, 0, 0.05), (0.95, 0.8, 1)])
def test_protected_exceedance_is_calibrated_in_simulation(frequency, low, high):
    rng, decisions = np.random.default_rng(2), []
    for _ in range(100):
        signs = np.where(rng.random(30) < frequency, 1, -1)
        log_evidence = stats.norm.logpdf(rng.normal(1.5 * signs)[:, None], [1.5, -1.5])
        decisions.append(select_models(log_evidence).protected_exceedance.max() > 0.95)
    assert low <= np.mean(decisions) <= high


def compute_held_out(y):
    """Return the log likelihood of each row of `y` under the mean of the other rows."""
    return sum(stats.norm.logpdf(y[index], np.delete(y, index, 0).mean()).sum() for index in range(len(y)))


def test_folds_leave_out_each_level():
    for column in ("subject", "d.subject"):
        assert load_spec().using(folds=column).run("pooled").rows[0]["held_out"] == approx(compute_held_out(Y))
    rows = load_spec(trials=TRIALS[2:]).using(folds="block", jobs=2).run("each").rows
    blocks = [Y[0, 2:].reshape(2, 2), *Y[1:].reshape(3, 3, 2)]
    assert [row["held_out"] for row in rows] == approx(list(map(compute_held_out, blocks)))


@pytest.mark.parametrize(
    ("prediction", "column", "message"),
    [
        ("mu, 1) by d.subject", "subject", "no other remains to fit for subject = s3"),
        ("mu, 1)", "subjet", "neither an integer nor a column"),
        ("mu, 1)", "gap", "missing"),
        ("mu + mean(d.y over d), 1)", "subject", "depends on that row's response"),
        ("mu + (if position(d) > 1 then rows(d)[position(d) - 1].y else 0), 1)", "subject", "responses of others"),
    ],
)
def test_invalid_folds_are_an_error(prediction, column, message):
    spec = load_spec(f"fit f = d.y ~ normal({prediction}", TRIALS.assign(gap=[None, *range(23)]))
    with pytest.raises(cogspec.SpecError, match=message):
        spec.using(folds=column).run("f")


def test_pack_and_report_include_group_results(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TRIALS.assign(half=[1, 2] * 12).to_csv("d.csv", index=False)
    PEOPLE.to_csv("people.csv", index=False)
    text = "compare each, null\nquery estimates = each.mu\nquery r = correlation(each.mu, people.age over each)"
    (tmp_path / "s.cog").write_text(f"{SPEC}{text}\nplot estimates by subject")
    assert main(["pack", "s.cog", "--folds", "half", "-o", "s.zip"]) == 0
    assert main(["run", "s.zip"]) == 0
    assert "held_out" in capsys.readouterr().out
    assert main(["report", "s.cog", "-o", "s.html"]) == 0
    assert "pxp" in (tmp_path / "s.html").read_text()
