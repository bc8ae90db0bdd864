"""The endpoints and strengths of random edges."""

import itertools

from reference.enumeration import Link
from reference.expressions import (
    Domain,
    Expression,
    apply_function,
    join_with_commas,
    list_combinations,
    make_literal,
    make_symbol,
)

ALWAYS = Expression("", lambda env: True)


class EdgeEndpoints:
    """The endpoints of an edge statement, and the loops that replicate it."""

    def __init__(self, model, cause, effect, has_one_parent=False):
        self.model, self.symbols, self.indices = model, (cause, effect), {}
        self.generator, self.loops, self.filter, self.is_bare = model.generator, "", ALWAYS, False
        if cause is effect:
            first, *_, last = effect.index_domains[0].levels
            index = self.add_index(Domain(f"{first}..{last - 1}", effect.index_domains[0].levels[:-1]))
            self.endpoint_indices = [index], [apply_function("{} + 1", lambda i: i + 1, index)]
        else:
            effect_indices = [
                self.add_index(d) if has_one_parent or model.sample_bernoulli(0.8) else self.choose_index(d)
                for d in effect.index_domains
            ]
            loops_over_causes = not has_one_parent and model.sample_bernoulli(0.6)
            self.endpoint_indices = (
                [self.add_index(d) if loops_over_causes else self.choose_index(d) for d in cause.index_domains],
                effect_indices,
            )
        texts = [
            symbol.index_by(*indices).text for symbol, indices in zip(self.symbols, self.endpoint_indices, strict=True)
        ]
        looped = [[index.text in self.indices for index in indices] for indices in self.endpoint_indices]
        bare = [n for n in (0, 1) if 0 < len(looped[n]) == len(self.indices) and not any(looped[1 - n])]
        if bare and cause is not effect and "]." not in self.symbols[bare[0]].template and model.sample_bernoulli(0.5):
            texts[bare[0]], self.is_bare = texts[bare[0]].partition("[")[0], True
        elif self.indices:
            self.generator = model.generator.add_symbols(*(make_symbol(*index) for index in self.indices.items()))
            self.loops = " for " + join_with_commas(f"{name} in {domain}" for name, domain in self.indices.items())
            if not has_one_parent and model.sample_bernoulli(0.3):
                name, domain = model.choose_option(*self.indices.items())
                skipped = model.choose_option(*domain.levels)
                self.filter = Expression(f"{name} != {skipped}", lambda env: env[name] != skipped)
                self.loops += f" if {self.filter}"
        self.cause, self.effect = texts
        all_levels = list_combinations({name: domain.levels for name, domain in self.indices.items()})
        self.levels = [levels for levels in all_levels if self.filter.evaluate(levels)]
        self.count = max(1, len(self.levels))

    def add_index(self, domain):
        name = self.model.make_unique_name("i")
        self.indices[name] = domain
        return make_symbol(name, domain).index_by()

    def choose_index(self, domain):
        """Return a loop index whose levels are in `domain`, or a literal level."""
        usable = [name for name, index_domain in self.indices.items() if set(index_domain.levels) <= set(domain.levels)]
        if usable and not self.is_bare and self.model.sample_bernoulli(0.7):
            return make_symbol(self.model.choose_option(*usable), domain).index_by()
        return make_literal(self.model.choose_option(*domain.levels))

    def get_key(self, end, env):
        return self.symbols[end].key(env, *(index.evaluate(env) for index in self.endpoint_indices[end]))

    def iterate_links(self, strength, when):
        cause = self.symbols[0].index_by(*self.endpoint_indices[0])
        for scope, levels in itertools.product(self.model.scopes, self.levels):
            link = Link(scope.bind_expression(cause, levels), scope.bind_expression(strength, levels), when.evaluate)
            yield self.get_key(1, levels | {"instance": scope.instance}), link, scope, levels


def make_strength(generator, kind, edge_count):
    """Return an edge strength. For `additive`, a base and three statements of `edge_count` edges sum to at most 1."""
    if kind == "logit":
        return generator.make_number(generator.choose_option(0, 1))
    probability = generator.make_probability(generator.choose_option(0, 0, 1))
    return (
        apply_function(f"{{}} / {4 * edge_count}", lambda p: p / (4 * edge_count), probability)
        if kind == "additive"
        else probability
    )
