"""Random declarations. Each adds its text to a spec, and its variables to the reference network."""

import itertools
import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reference.distributions import make_categorical, make_distribution, make_markov_distribution, select_pmf
from reference.edges import ALWAYS, EdgeEndpoints, make_strength
from reference.enumeration import BINARY, Copy, Gate, Link, Network, RandomVariable, make_bernoulli_pmf
from reference.expressions import (
    BOOLEAN,
    DOMAINS,
    PREAMBLE,
    PROBABILITIES,
    PROBABILITY,
    Expression,
    ExpressionGenerator,
    Symbol,
    apply_function,
    join_with_commas,
    list_combinations,
    make_conditional,
    make_literal,
    make_symbol,
)


class Scope(NamedTuple):
    """The scope of a declaration: the top level, or one instance of a template."""

    instance: tuple | None = None
    enter_scope: object = lambda env: env

    def bind_expression(self, expression, indices):
        return lambda env: expression.evaluate(self.enter_scope(env) | indices)


class ModelGenerator:
    """Generates a model. Every name is a letter and a number, so that `find_names` matches it."""

    def __init__(self, rng):
        numbers = itertools.count(1)
        self.rng, self.generator = rng, ExpressionGenerator(rng, lambda prefix: f"{prefix}{next(numbers)}")
        self.make_unique_name, self.choose_option, self.sample_bernoulli = (
            self.generator.make_unique_name,
            self.generator.choose_option,
            self.generator.sample_bernoulli,
        )
        self.statements, self.blocks, self.scopes = [PREAMBLE], [], [Scope()]
        self.parameters, self.factors, self.table = {}, {}, []
        self.agency, self.role_links, self.failure_variables = None, [], {}
        self.without_mechanism = set()  # the names read by variables with more than two states
        self.reads = {}  # the names that each declaration mentions
        self.world_count = 1

    @property
    def is_top(self):
        return self.scopes[0].instance is None

    def emit_statement(self, name, statement):
        self.statements.append(statement)
        self.reads.setdefault(name, set()).update(find_names(statement))

    def declare_symbol(self, symbol):
        self.generator = self.generator.add_symbols(symbol)

    def find_ancestors(self, names):
        closure = set(names)
        while added := set().union(*(self.reads.get(name, ()) for name in closure)) - closure:
            closure |= added
        return closure

    def build_network(self):
        mentioned = self.find_ancestors(self.reads)
        cells = self.table[0] if self.table and "d0" in mentioned else ()
        names = [name for name in (*self.parameters, *self.factors) if name in mentioned]
        return Network(self.blocks, [*names, *(f"d0.{column}" for column in cells)])

    def list_settings(self):
        """Return every condition of the experimental design."""
        rows = [
            {f"d0.{column}": cell for column, cell in row.items()}
            | {column: cell for column, cell in row.items() if column in self.factors}
            for row in self.table
        ] or [{}]
        free = {name: domain.levels for name, domain in self.factors.items() if name not in rows[0]}
        return [row | levels for row in rows for levels in list_combinations(free)]

    # Experimental design

    def add_parameter(self):
        name = self.make_unique_name("p")
        self.parameters[name] = self.choose_option(*PROBABILITIES)
        self.statements.append(f"param {name} = {self.parameters[name]}")
        self.declare_symbol(make_symbol(name, PROBABILITY))

    def add_factor(self):
        name = self.make_unique_name("f")
        self.factors[name] = self.choose_option(*DOMAINS)
        self.statements.append(f"factor {name} in {self.factors[name]}")
        self.declare_symbol(make_symbol(name, self.factors[name]))

    def add_table(self):
        """Add a table whose rows cover every level of the factor that it joins, and one level twice."""
        join_column, domain = next(
            iter(self.factors.items()), (self.make_unique_name("c"), self.choose_option(*DOMAINS))
        )
        levels = [*domain.levels, self.choose_option(*domain.levels)]
        self.rng.shuffle(levels)
        probability, flag = self.make_unique_name("c"), self.make_unique_name("c")
        self.table = [
            {
                "id": f"row_{n}",
                join_column: level,
                probability: self.choose_option(*PROBABILITIES),
                flag: self.choose_option(0, 1),
            }
            for n, level in enumerate(levels)
        ]
        lines = [join_with_commas(self.table[0]), *(join_with_commas(row.values()) for row in self.table)]
        self.statements.append("\n".join(["table d0 {", *lines, "}"]))
        self.declare_symbol(make_symbol(f"d0.{join_column}", domain))
        self.declare_symbol(make_symbol(f"d0.{probability}", PROBABILITY))
        self.declare_symbol(Symbol(f"(d0.{flag} = 1)", BOOLEAN, lambda env: env[f"d0.{flag}"]))

    def make_complementary_conditions(self):
        """Return the conditions of two `when` blocks, of which exactly one holds."""
        name, domain = self.choose_option(*self.factors.items())
        level = self.choose_option(*domain.levels)
        return [
            Expression(f"{name} = {level}", lambda env: env[name] == level),
            Expression(f"{name} != {level}", lambda env: env[name] != level),
        ]

    # Named expressions

    def make_binders(self, domains):
        indices = {self.make_unique_name("i"): domain for domain in domains}
        text = f"[{join_with_commas(f'{name} in {domain}' for name, domain in indices.items())}]" if indices else ""
        return indices, text, self.generator.add_symbols(*(make_symbol(*index) for index in indices.items()))

    def add_let(self, make_body=None):
        name, value_domain = (
            self.make_unique_name("e"),
            PROBABILITY if make_body else self.choose_option(PROBABILITY, BOOLEAN),
        )
        indices, plate, generator = self.make_binders(self.rng.choices(DOMAINS, k=self.choose_option(0, 1, 1, 2)))
        is_random = not make_body and self.sample_bernoulli(0.6)
        generator = generator if is_random or make_body else generator.exclude_random_symbols()
        body = (
            make_body(generator)
            if make_body
            else generator.make_probability()
            if value_domain == PROBABILITY
            else generator.make_condition()
        )
        self.define_let(name, indices, plate, value_domain, body, is_random)

    def define_let(self, name, indices, plate, value_domain, body, is_random=True):
        self.emit_statement(name, f"let {name}{plate} = {body}")

        def read_element(env, *levels):
            return body.evaluate(env | dict(zip(indices, levels, strict=True)))

        self.declare_symbol(
            Symbol(name + format_placeholders(indices), value_domain, read_element, tuple(indices.values()), is_random)
        )

    def add_def(self):
        name, first, second, flag = (self.make_unique_name(prefix) for prefix in "gaaa")
        inside = self.generator.exclude_random_symbols().add_symbols(
            make_symbol(first, PROBABILITY), make_symbol(second, PROBABILITY), make_symbol(flag, BOOLEAN)
        )
        body = make_conditional(inside.make_condition(1), inside.make_probability(1), inside.make_probability(1))
        signature, local = f"def {name}({first}, {flag}, {second} = 0.25)", self.make_unique_name("e")
        self.emit_statement(
            name,
            self.choose_option(f"{signature} = {body}", f"{signature} {{\nlet {local} = {body}\nreturn {local}\n}}"),
        )

        def make_call(generator, depth):
            arguments = {first: generator.make_probability(depth), flag: generator.make_condition(depth)}
            text = join_with_commas(arguments.values())
            if generator.sample_bernoulli(0.5):
                arguments[second] = generator.make_probability(0)
                text += generator.choose_option(", ", f", {second}: ") + arguments[second].text
            return Expression(
                f"{name}({text})",
                lambda env: body.evaluate(env | {second: 0.25} | {k: v.evaluate(env) for k, v in arguments.items()}),
            )

        self.generator = replace(self.generator, functions=(*self.generator.functions, make_call))

    # Variables

    def make_plate(self, states, domains=None):
        """Return the name and symbol of a new variable or plate, small enough to bound the number of worlds."""
        if domains is None:
            domains = self.rng.choices(DOMAINS, k=self.choose_option(0, 0, 0, 1, 1, 2))
            while domains and self.world_count * len(states.levels) ** self.count_variables(domains) > 1000:
                domains.pop()
        self.world_count *= len(states.levels) ** self.count_variables(domains)
        name, is_top = self.make_unique_name("V"), self.is_top

        def get_key(env, *levels):
            return name, None if is_top else env["instance"], *levels

        return name, make_variable_symbol(name + format_placeholders(domains), states, domains, get_key)

    def count_variables(self, domains):
        return len(self.scopes) * math.prod(len(domain.levels) for domain in domains)

    def iterate_elements(self, name, indices):
        for scope in self.scopes:
            for levels in list_combinations({index: domain.levels for index, domain in indices.items()}):
                yield (name, scope.instance, *levels.values()), scope, levels

    def add_variable(self, states=None, domains=None):
        states = states or self.choose_option(BOOLEAN, BOOLEAN, BOOLEAN, *DOMAINS[1:])
        name, symbol = self.make_plate(states, domains)
        indices, plate, generator = self.make_binders(symbol.index_domains)
        pmf = make_distribution(generator, states)
        if len(symbol.index_domains) == 1 and symbol.index_domains[0].is_numeric and self.sample_bernoulli(0.5):
            pmf = make_markov_distribution(generator, symbol, *indices, pmf)
        if self.factors and self.is_top and self.sample_bernoulli(0.15):
            (this, that), other = self.make_complementary_conditions(), make_distribution(generator, states)
            self.emit_statement(name, wrap_in_when(this, [f"var {name}{plate} ~ {pmf}"]))
            self.emit_statement(name, wrap_in_when(that, [f"var {name}{plate} ~ {other}"]))
            pmf = apply_function("{} {} {}", select_pmf, this, pmf, other)
        else:
            self.emit_statement(name, f"var {name}{plate} ~ {pmf}")
        for key, scope, levels in self.iterate_elements(name, indices):
            self.blocks.append([RandomVariable(key, states.levels, scope.bind_expression(pmf, levels))])
        if len(states.levels) > 2:
            self.without_mechanism |= find_names(pmf.text)
        self.declare_symbol(symbol)

    def add_local_variable(self):
        """Add a `def` with a local variable, called twice for each element of a plate."""
        function, probability, local_variable, name = map(self.make_unique_name, "gaVV")
        body = f"var {local_variable} ~ bernoulli({probability})\nreturn {local_variable}"
        self.statements.append(f"def {function}({probability}) {{\n{body}\n}}")
        indices, plate, generator = self.make_binders(self.choose_option([], [self.choose_option(*DOMAINS)]))

        def make_call():
            name_at_call, arguments = self.make_unique_name("V"), generator.make_probability(1)
            for key, scope, levels in self.iterate_elements(name_at_call, indices):
                self.blocks.append(
                    [
                        RandomVariable(
                            key,
                            BINARY,
                            scope.bind_expression(apply_function("", make_bernoulli_pmf, arguments), levels),
                        )
                    ]
                )
                self.world_count *= 2
            return Expression(f"{function}({arguments})", lambda env: env[name_at_call, None, *map(env.get, indices)])

        self.define_let(name, indices, plate, BOOLEAN, generator.make_connective(make_call(), make_call()))

    def add_deterministic(self):
        """Add a categorical `let`, which unlike a categorical variable may be a descendant of a `had`."""
        states, name = self.choose_option(*DOMAINS), self.make_unique_name("e")
        indices, plate, generator = self.make_binders(self.choose_option([], [self.choose_option(*DOMAINS)]))
        body, *others = map(make_literal, states.levels)
        for other in others:
            body = make_conditional(generator.make_reference(self.find_binary()), other, body)
        self.define_let(name, indices, plate, states, body)

    def add_gate(self, domains=None):
        kind = self.choose_option("noisy_or", "noisy_or", "noisy_or", "additive", "logit")
        name, effect = self.make_plate(BOOLEAN, domains)
        indices, plate, generator = self.make_binders(effect.index_domains)
        base = make_strength(generator, kind, 1)
        self.emit_statement(name, f"var {name}{plate} ~ {kind}({base})")
        gates = {
            key: Gate(key, kind, scope.bind_expression(base, levels))
            for key, scope, levels in self.iterate_elements(name, indices)
        }
        causes = [symbol for symbol in self.generator.symbols if symbol.value_domain == BOOLEAN and symbol.key]
        causes = self.rng.sample(causes, min(len(causes), self.choose_option(1, 1, 2, 3)))
        if len(effect.index_domains) == 1 and effect.index_domains[0].is_numeric and self.sample_bernoulli(0.3):
            causes[:1] = [effect]
        for cause in causes:
            endpoints = EdgeEndpoints(self, cause, effect)
            for when in (
                self.rng.sample(self.make_complementary_conditions(), self.choose_option(1, 2))
                if self.choose_conditional()
                else [ALWAYS]
            ):
                self.emit_statement(name, wrap_in_when(when, self.add_edges(endpoints, gates, kind, when)))
        if (preventer := self.find_binary()) and self.sample_bernoulli(0.3):
            endpoints = EdgeEndpoints(self, preventer, effect)
            strength = endpoints.generator.make_probability(1)
            self.emit_statement(name, f"{endpoints.cause} -| {endpoints.effect} : {strength}{endpoints.loops}")
            for key, link, _, _ in endpoints.iterate_links(strength, ALWAYS):
                gates[key].preventers.append(link)
        self.blocks += [[gate] for gate in gates.values()]
        self.declare_symbol(effect)

    def add_copy(self):
        cause = self.generator.find_symbol(
            lambda candidate: (
                candidate.key and candidate.value_domain != BOOLEAN and not candidate.value_domain.is_numeric
            )
        )
        if not cause:
            return self.add_variable(self.choose_option(*DOMAINS[3:]))
        name, effect = self.make_plate(cause.value_domain)
        indices, plate, generator = self.make_binders(effect.index_domains)
        base = make_categorical(generator.exclude_random_symbols(), cause.value_domain, "noisy_copy")
        self.emit_statement(name, f"var {name}{plate} ~ {base}")
        gates = {
            key: Gate(key, "", scope.bind_expression(base, levels))
            for key, scope, levels in self.iterate_elements(name, indices)
        }
        endpoints = EdgeEndpoints(self, cause, effect, has_one_parent=True)
        self.emit_statement(name, wrap_in_when(ALWAYS, self.add_edges(endpoints, gates, "noisy_copy", ALWAYS)))
        self.blocks += [[Copy(key, cause.value_domain.levels, gate.base, *gate.links)] for key, gate in gates.items()]
        return self.declare_symbol(effect)

    def choose_conditional(self):
        return self.factors and self.sample_bernoulli(0.25)

    def find_binary(self):
        return self.generator.find_symbol(lambda candidate: candidate.value_domain == BOOLEAN and candidate.key)

    def add_edges(self, endpoints, gates, kind, when):
        """Add the edges between `endpoints` to `gates`, with random roles and disablers. Return the statements."""
        strength = make_strength(endpoints.generator, kind, endpoints.count)
        links = list(endpoints.iterate_links(strength, when))
        before = after = ""
        if self.is_top and "." not in endpoints.cause and len(links) < 4 and self.sample_bernoulli(0.35):
            agent_weight = endpoints.generator.exclude_random_symbols().make_probability(0)
            before, after, agent_weight = self.choose_option(
                ("agent ", "patient ", make_literal(1)),
                ("patient ", "agent ", make_literal(0)),
                (f"agent({agent_weight}) ", "", agent_weight),
            )
            for key, link, scope, levels in links:
                self.add_roles(
                    endpoints.get_key(0, levels), key, link, scope.bind_expression(agent_weight, levels), kind
                )
        statements = [f"{before}{endpoints.cause} -> {after}{endpoints.effect} : {strength}{endpoints.loops}"]
        if (symbol := self.find_binary()) and self.sample_bernoulli(0.3):
            disabler, strength = (
                symbol.index_by(*map(endpoints.choose_index, symbol.index_domains)),
                endpoints.generator.make_probability(1),
            )
            statements.append(f"{disabler} -| ({endpoints.cause} -> {endpoints.effect}) : {strength}{endpoints.loops}")
            for _, link, scope, levels in links:
                link.disablers.append(
                    Link(scope.bind_expression(disabler, levels), scope.bind_expression(strength, levels))
                )
        for key, link, _, _ in links:
            gates[key].links.append(link)
        return statements

    def add_roles(self, cause, effect, link, agent_weight, kind):
        if not self.agency:
            self.agency = [self.generator.exclude_random_symbols().make_probability(0) for _ in range(3)]
            self.emit_statement("agency", "agency(rate: {}, agent: {}, patient: {})".format(*self.agency))
        rate, agent, patient = (expression.evaluate for expression in self.agency)
        self.reads[effect[0]].add("agency")
        failure, disabled = ("F", *cause), ("disabled", len(self.blocks))
        if failure not in self.failure_variables:
            self.failure_variables[failure] = RandomVariable(failure, BINARY, lambda env: make_bernoulli_pmf(rate(env)))
            self.blocks.append([self.failure_variables[failure]])
            self.world_count *= 2

        def get_disabling_strength(env):
            return agent_weight(env) * agent(env) + (1 - agent_weight(env)) * patient(env)

        if not kind.startswith("noisy"):
            link.disablers.append(Link(lambda env: env[failure], get_disabling_strength))
            return
        # The disabler's exogenous noise is an explicit variable, so that `blame` can query it.
        self.blocks.append(
            [
                RandomVariable(
                    disabled, BINARY, lambda env: make_bernoulli_pmf(env[failure] * get_disabling_strength(env))
                )
            ]
        )
        self.world_count *= 1.5
        link.disablers.append(Link(lambda env: env[disabled], lambda env: 1))
        if link.is_present is ALWAYS.evaluate:
            self.role_links.append((cause, effect, disabled))

    def add_template(self):
        """Add a template of two variables, with one instance, two instances or a plate of them."""
        name, probability, flag = self.make_unique_name("m"), self.make_unique_name("a"), self.make_unique_name("a")
        outer, start, instances, scopes = self.generator, len(self.statements), [], []
        for domains in self.choose_option([[]], [[], []], [[self.choose_option(*DOMAINS)]]):
            instance = self.make_unique_name("n")
            indices, plate, generator = self.make_binders(domains)
            arguments = {probability: generator.make_probability(1), flag: generator.make_condition(1)}
            instances.append((instance, domains, f"{name} {instance}{plate}({join_with_commas(arguments.values())})"))
            for levels in list_combinations({index: domain.levels for index, domain in indices.items()}):
                scopes.append(make_instance_scope((instance, *levels.values()), arguments, levels))
        self.scopes = scopes
        self.generator = inside = outer.add_symbols(
            make_symbol(probability, PROBABILITY, True), make_symbol(flag, BOOLEAN, True)
        )
        self.add_variable(BOOLEAN, [])
        self.choose_option(self.add_gate, self.add_variable)()
        members, body = self.generator.symbols[len(inside.symbols) :], self.statements[start:]
        self.statements[start:] = ["\n".join([f"model {name}({probability}, {flag}) {{", *body, "}"])]
        self.generator, self.scopes = outer, [Scope()]
        for instance, domains, statement in instances:
            self.emit_statement(probability, statement)
            self.reads[flag] = {probability}
            for member in members:
                self.declare_symbol(make_member_symbol(instance, domains, member))

    def add_graph(self):
        """Add variables whose edges are those of a latent DAG."""
        nodes = self.choose_option(DOMAINS[3], DOMAINS[3], DOMAINS[4])
        graphs, graph = enumerate_dags(nodes.levels), self.make_unique_name("G")
        self.emit_statement(graph, f"var {graph} ~ uniform(dags({nodes}))")
        uniform_pmf = dict.fromkeys(range(len(graphs)), 1 / len(graphs))
        self.blocks.append([RandomVariable((graph,), tuple(uniform_pmf), lambda env: uniform_pmf)])
        self.world_count *= len(graphs)

        def has_edge(env, *edge):
            return np.array([int(edge in edges) for edges in graphs])[env[graph,]]

        name, symbol = self.make_plate(BOOLEAN, [nodes])
        base, strength = self.generator.make_probability(1), self.generator.exclude_random_symbols().make_probability(0)
        self.emit_statement(name, f"var {name}[x in {nodes}] ~ noisy_or({base})")
        loops = f"for x in {nodes}, y in {nodes} if x != y"
        self.emit_statement(name, f"{name}[x] -> {name}[y] : {strength} * {graph}[x, y] {loops}")

        def make_link(x, y):
            return Link(
                symbol.index_by(make_literal(x)).evaluate, lambda env: strength.evaluate(env) * has_edge(env, x, y)
            )

        self.blocks.append(
            [
                Gate((name, None, y), "noisy_or", base.evaluate, [make_link(x, y) for x in nodes.levels if x != y])
                for y in nodes.levels
            ]
        )
        self.declare_symbol(Symbol(graph + "[{}, {}]", BOOLEAN, has_edge, (nodes, nodes), True))
        self.declare_symbol(symbol)


def make_variable_symbol(template, states, domains, key):
    return Symbol(template, states, lambda env, *levels: env[key(env, *levels)], tuple(domains), True, key)


def make_member_symbol(instance, domains, member):
    def get_key(_env, *levels):
        return member.key({"instance": (instance, *levels[: len(domains)])}, *levels[len(domains) :])

    return make_variable_symbol(
        f"{instance}{format_placeholders(domains)}.{member.template}",
        member.value_domain,
        (*domains, *member.index_domains),
        get_key,
    )


def make_instance_scope(instance, arguments, levels):
    def enter_scope(env):
        return (
            env
            | {name: argument.evaluate(env | levels) for name, argument in arguments.items()}
            | {"instance": instance}
        )

    return Scope(instance, enter_scope)


def enumerate_dags(nodes):
    """Return every edge set that is consistent with some topological order of `nodes`."""
    graphs = set()
    for order in itertools.permutations(nodes):
        forward = list(itertools.combinations(order, 2))
        for kept in itertools.product(BINARY, repeat=len(forward)):
            graphs.add(tuple(sorted(itertools.compress(forward, kept))))
    return sorted(graphs)


def wrap_in_when(when, statements):
    return "\n".join(statements if when is ALWAYS else [f"when {when} {{", *statements, "}"])


def format_placeholders(indices):
    return f"[{join_with_commas('{}' for _ in indices)}]" if indices else ""


def find_names(text):
    return set(re.findall(r"(?<![a-zA-Z])[a-zA-Z]\d+\b", text))
