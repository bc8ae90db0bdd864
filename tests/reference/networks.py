"""Random Bayesian networks in BIF, with posteriors computed from the full joint table."""

import itertools
import random
from typing import NamedTuple

import numpy as np

STATES = (("yes", "no"), ("TRUE", "FALSE"), ("low", "mid", "high"), ("a", "b", "c", "d"), ("s0", "s1"))


class Node(NamedTuple):
    name: str
    states: tuple
    parents: list
    table: np.ndarray  # an axis for each parent, and then one for itself


def generate_network(seed, size):
    """Return `size` nodes. Some probabilities are exactly 0 or 1, so that some evidence is impossible."""
    rng, nodes = random.Random(seed), []
    for index in range(size):
        states, parents = rng.choice(STATES), rng.sample(nodes[-12:], min(index, rng.randint(0, 3)))
        shape = [len(parent.states) for parent in parents]
        rows = []
        for _ in itertools.product(*map(range, shape)):
            cuts = sorted(rng.randint(0, 16) / 16 for _ in states[1:])
            rows.append(np.diff([0, *cuts, 1]))
        nodes.append(Node(f"N{index}", states, parents, np.reshape(rows, (*shape, -1))))
    return nodes


def format_bif(nodes, seed):
    """Return the BIF text of `nodes`, with the tables and their rows shuffled by `seed`."""
    rng, variables, tables = random.Random(seed), [], []
    for name, states, parents, table in nodes:
        variables.append(f"variable {name} {{\n type discrete [ {len(states)} ] {{ {', '.join(states)} }};\n}}")
        rows = []
        for indices in np.ndindex(table.shape[:-1]):
            given = ", ".join(parent.states[n] for parent, n in zip(parents, indices, strict=True))
            rows.append(f" {f'({given})' if parents else 'table'} {', '.join(map(str, table[indices]))};")
        rng.shuffle(rows)
        given = " | " + ", ".join(parent.name for parent in parents) if parents else ""
        tables.append("\n".join([f"probability ( {name}{given} ) {{", *rows, "}"]))
    rng.shuffle(tables)
    return "\n".join(["network random {\n}", *variables, *tables, ""])


def compute_posteriors(nodes, evidence, interventions):
    """Return each node's posterior, or None if `evidence` is impossible. Both dicts map names to states."""
    axis, operands = {node.name: n for n, node in enumerate(nodes)}, []
    for name, states, parents, table in nodes:
        if name not in interventions:
            operands += [table, [*(axis[parent.name] for parent in parents), axis[name]]]
        if name in (fixed := evidence | interventions):
            operands += [np.array(states) == fixed[name], [axis[name]]]
    joint = np.einsum(*operands, list(axis.values()))
    if not joint.any():
        return None
    return {name: np.einsum(joint, list(axis.values()), [n]) / joint.sum() for name, n in axis.items()}


def format_marginal_queries(nodes, evidence, interventions):
    """Return a spec that imports random.bif and queries the posterior of each of `nodes`."""
    given = [f'{name} = "{state}"' for name, state in evidence.items()]
    given += [f'do({name} = "{state}")' for name, state in interventions.items()]
    conditions = f" | {', '.join(given)}" if given else ""
    return "\n".join(['use "random.bif"', *(f"query of_{node.name} = P({node.name}{conditions})" for node in nodes)])
