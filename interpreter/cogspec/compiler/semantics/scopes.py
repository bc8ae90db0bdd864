"""Symbol tables. All contexts share a scope, and each binding caches one value per context."""

from collections.abc import Iterable, Sequence
from typing import Final, Generic, NamedTuple, TypeVar

from cogspec.compiler.semantics.values import StructuredValue, Value
from cogspec.data.network_builder import NetworkNode
from cogspec.errors import DeclarationError, Span, SpecError
from cogspec.ir.axes import Axes
from cogspec.ir.node import Operand
from cogspec.syntax import ast

OUTPUT_STATEMENT_TYPES = (ast.OutputStatement, ast.Fit, ast.RestrictedFit)
_TOP_LEVEL_TYPES = (ast.Param, ast.Factor, ast.Table, ast.Use, ast.Fit, ast.RestrictedFit, ast.Compare, ast.Plot)

# An `ast.Name` declares a formal parameter or a loop variable during name resolution.
type DeclarationNode = ast.Declaration | NetworkNode | FailureDeclaration | PrefixDeclaration | ast.Name
type Definition = ast.Def | ast.Model

# The variance is explicit, because a type parameter of a `NamedTuple` is inferred to be invariant.
_StatementT = TypeVar("_StatementT", covariant=True, default="ast.Statement | DeclarationNode")
_DeclarationT = TypeVar("_DeclarationT", covariant=True, default=DeclarationNode)

UNDECLARED = sentinel("UNDECLARED")


class GuardedStatement(NamedTuple, Generic[_StatementT]):
    """The statement `node`, with the `conditions` of the enclosing `when` blocks."""

    node: _StatementT
    conditions: tuple[ast.Expression, ...]
    scope: Scope  # the scope in which its names are resolved


class Binding(Generic[_DeclarationT]):
    """The declarations of `name`, of which at most one may be active in any condition."""

    __slots__ = ("name", "is_argument", "_statements", "statements", "values", "cache")

    def __init__(self, name: str, statement: GuardedStatement[_DeclarationT], is_argument: bool = False) -> None:
        self.name, self.is_argument = name, is_argument
        self._statements = [statement]
        self.statements: Final[Sequence[GuardedStatement[_DeclarationT]]] = self._statements  # a read-only view
        self.values: dict[object, Value] = {}  # keyed by context
        self.cache: object = None  # a context-independent result, whose type the declaration's elaborator defines

    @property
    def node(self) -> _DeclarationT:
        return self.statements[0].node

    @property
    def scope(self) -> Scope:
        return self.statements[0].scope

    def replace_node(self, node: _DeclarationT) -> None:  # type: ignore[misc]
        self._statements[0] = self._statements[0]._replace(node=node)


class DynamicContext(NamedTuple):
    """The state that a scope inherits from its call site rather than from its lexical parent."""

    open_axes: Axes = ()  # the axes of the enclosing vectorized loops
    branch_conditions: tuple[Operand, ...] = ()  # the conditions on columns of the enclosing branches
    query_depth: int = 0  # the number of enclosing distributions and queries
    callers: tuple[Definition, ...] = ()  # the call stack of functions and templates


class Scope(StructuredValue):
    """The symbol table of a file, a call or a loop body. As a value, it is an instance of a model."""

    kind = "an instance of a model"

    def __init__(
        self, parent: Scope | None, dynamic_context: DynamicContext | None = None, prefix: str | None = None
    ) -> None:
        self.parent = parent
        self.names: dict[str, Binding | Value] = {}
        self.functions: dict[str, Binding[Definition]] = {}  # functions and templates have their own namespace
        self._failures: dict[str, Binding[FailureDeclaration]] = {}
        self.dynamic_context: DynamicContext = dynamic_context or (
            parent.dynamic_context if parent else DynamicContext()
        )
        self.prefix: str = prefix if prefix is not None else parent.prefix if parent else ""
        self.root: Scope | None = parent.root if parent else None  # the call that owns this scope's variables
        self.statements: list[GuardedStatement] = []  # instances, and the statements that declare no name

    def get_label(self) -> str:
        return self.prefix.rstrip(".")

    def lookup(self, name: str) -> Binding | Value | UNDECLARED:
        """Return the entry for `name` in this scope or its ancestors, or else `UNDECLARED`."""
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            scope = scope.parent
        return self.lookup_failure_variable(name) or UNDECLARED

    def lookup_function(self, name: str) -> Binding[Definition] | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.functions:
            scope = scope.parent
        return scope.functions[name] if scope else None

    def lookup_failure_variable(self, name: str) -> Binding | None:
        """Return the implicit binding of `name` if it is `F_C` for a variable `C`."""
        cause = self.lookup(name[2:]) if name.startswith("F_") else None
        if not isinstance(cause, Binding) or not isinstance(cause.node, ast.Var):
            return None
        return cause.scope.get_failure_binding(cause)

    def get_failure_binding(self, cause: Binding) -> Binding:
        name, statement = f"F_{cause.name}", GuardedStatement(FailureDeclaration(cause.node.span, cause), (), self)
        return self._failures.setdefault(name, Binding(name, statement))

    def declare(self, statements: Iterable[ast.Statement], conditions: tuple[ast.Expression, ...] = ()) -> None:
        """Add `statements` to this scope, guarded by `conditions`."""
        is_nested = self.parent is not None
        for node in statements:
            if (isinstance(node, _TOP_LEVEL_TYPES) and (is_nested or conditions)) or (
                is_nested and isinstance(node, ast.OutputStatement)
            ):
                message = f"`{node.span.text.split(maxsplit=1)[0]}` can't be used inside a block"
                raise DeclarationError(node.span, message, "Move it to the top level.")
            if isinstance(node, ast.When):
                self.declare(node.statements, (*conditions, node.condition))
            elif isinstance(node, ast.Declaration):
                self._add_declaration(GuardedStatement(node, conditions, self))
            if isinstance(node, ast.Edge | ast.Agency | ast.Instance | ast.Use | ast.Compare | ast.Plot):
                self.statements.append(GuardedStatement(node, conditions, self))

    def _add_declaration(self, statement: GuardedStatement[ast.Declaration]) -> None:
        node, name = statement.node, statement.node.name
        binding = (self.functions if isinstance(node, ast.Def | ast.Model) else self.names).get(name.text)
        if isinstance(binding, Binding):
            if not (statement.conditions and binding.statements[0].conditions):
                raise make_duplicate_declaration_error(name.text, binding.node.span, name.span)
            binding._statements.append(statement)
        elif isinstance(node, ast.Def | ast.Model):
            self.functions[name.text] = Binding(name.text, GuardedStatement(node, statement.conditions, self))
        else:
            self.names[name.text] = Binding(name.text, statement)


class FailureDeclaration(NamedTuple):
    """The implicit declaration of `F_C` for the variable `cause`."""

    span: Span
    cause: Binding


class PrefixDeclaration(NamedTuple):
    """The declaration of the name after `use ... as`, which denotes the module's `scope`."""

    span: Span
    scope: Scope


def make_duplicate_declaration_error(name: str, first: Span, second: Span) -> SpecError:
    location = f"on line {first.line}" if first.source is second.source else f"at {first}"
    message = f"`{name}` is declared twice; the first is {location}"
    return DeclarationError(second, message, "Change or remove one of them.")
