"""Inference on random BIF networks, with evidence and interventions, against their full joint tables."""

import random

import pytest
from reference.networks import compute_posteriors, format_bif, format_marginal_queries, generate_network

import cogspec


@pytest.mark.parametrize("seed", range(60))
def test_posteriors_match_the_joint_table(seed, tmp_path):
    rng = random.Random(seed)
    nodes = generate_network(seed, size=rng.randint(5, 11))
    assignments = [(node.name, rng.choice(node.states)) for node in rng.sample(nodes, rng.randint(0, 5))]
    evidence, interventions = dict(assignments[:4]), dict(assignments[4:])
    (tmp_path / "random.bif").write_text(format_bif(nodes, seed))
    spec = cogspec.loads(format_marginal_queries(nodes, evidence, interventions), folder=tmp_path)

    if (expected := compute_posteriors(nodes, evidence, interventions)) is None:
        with pytest.raises(cogspec.SpecError, match="impossible"):
            spec.run_all()
        return
    for node, result in zip(nodes, spec.run_all().values(), strict=True):
        assert [row["state"] for row in result.rows] == list(node.states)
        assert result.values == pytest.approx(expected[node.name], abs=1e-12)
