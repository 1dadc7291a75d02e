"""Sees which Python state a function reads and writes, so that `jit` can tell when it has changed.

Python has no hook for reading an attribute or a closure, but it can call a trace function before
each instruction. That function cannot see the frame's stack of values, so it keeps a shadow of it.
For `cfg.loss["kl"]`, the shadow looks up `cfg`, then `loss`, then `"kl"`, just as the instructions
are about to, and tells the `AccessLog` of each place. It looks things up statically and takes what
a Python function returns from the trace, so none of the user's code runs twice.

The catch is code that the shadow cannot follow. Whatever is given to such code has escaped, and the
log assumes the worst of it. If the shadow loses track altogether, the log gives up, and the
function is recorded on every call.
"""

import builtins
import contextvars
import dis
import functools
import gc
import importlib.util
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, Self, TypeVar

import torch

from fshard.plan.trace.guards import places
from fshard.plan.trace.guards.access_log import AccessLog, Unknown, is_watched, runs_watched
from fshard.plan.trace.guards.places import ATOMS, BUFFERS, CONTAINERS, MISSING, is_a

T = TypeVar("T")

_UNKNOWN, _PRINTING, _NULL = Unknown(), Unknown(), object()
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_BUILTINS = (types.BuiltinFunctionType, types.MethodWrapperType)
_METHODS = (FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_DEFAULTS = vars(FunctionType)["__defaults__"]
_BLIND = frozenset(map(id, (isinstance, issubclass, id, callable, functools.partial)))
"""These do not look inside their arguments."""
_BYSTANDERS = ("importlib._bootstrap", "_frozen_importlib", "logging")
"""Whatever these call is no part of the step."""
_DECORATORS = ("contextlib", torch.no_grad.__call__.__module__, torch.autocast.__module__)
"""The wrappers that these make, such as `no_grad`'s, hand their arguments straight on."""
_TRANSFORMED = ("transformed", "__call__")
"""The names of the functions that fshard's transforms return."""

_IDLE = frozenset(
    """NOP RESUME PRECALL KW_NAMES MAKE_CELL COPY_FREE_VARS DELETE_FAST NOT_TAKEN JUMP_FORWARD
    JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT RETURN_CONST""".split()  # noqa: SIM905
)
_OPAQUE = frozenset(
    """BINARY_OP BINARY_SLICE COMPARE_OP UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT
    BUILD_SLICE FORMAT_VALUE FORMAT_WITH_SPEC CONVERT_VALUE CALL_INTRINSIC_1""".split()  # noqa: SIM905
)
"""These give their operands to C, and push one result."""
_BUILDING = frozenset(
    """BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP LIST_TO_TUPLE IS_OP
    MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE LOAD_CLOSURE""".split()  # noqa: SIM905
)
"""These push a new object, which may hold their operands but has not read them."""
_RESETTING = frozenset(
    """FOR_ITER END_FOR POP_ITER SEND END_SEND YIELD_VALUE GET_YIELD_FROM_ITER RETURN_GENERATOR
    CLEANUP_THROW BEFORE_WITH LOAD_SPECIAL WITH_EXCEPT_START PUSH_EXC_INFO POP_EXCEPT RERAISE
    CHECK_EXC_MATCH RAISE_VARARGS LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT LOAD_BUILD_CLASS
    UNPACK_SEQUENCE UNPACK_EX STORE_SLICE DELETE_SUBSCR SET_ADD MAP_ADD LIST_APPEND GET_LEN
    LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE MATCH_MAPPING MATCH_SEQUENCE MATCH_KEYS
    SETUP_ANNOTATIONS STORE_NAME DELETE_NAME LOAD_LOCALS JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP
    """.split()  # noqa: SIM905
)
"""These reach state only through the stack, so it is enough that the whole stack escapes."""


class _Instruction(NamedTuple):
    op: str
    """Its name, under which instructions that a shadow treats alike are merged."""
    name: Any
    arg: int
    effect: int
    """By how much the stack grows."""
    line: str
    successor: "_Instruction | None"
    """The one that must run next, unless this jumps."""


def _listing(code: CodeType) -> dict[int, _Instruction]:
    """The instructions by offset. A prefix counts as the one that it extends."""
    found: dict[int, _Instruction] = {}
    last = None
    for x in reversed(list(dis.get_instructions(code))):
        if last is None or x.opname != "EXTENDED_ARG":
            jumps = x.opcode in dis.hasjrel or x.opname in ("RERAISE", "CLEANUP_THROW")
            line = f"{code.co_filename}:{x.positions and x.positions.lineno}"
            effect = dis.stack_effect(x.opcode, x.arg)
            last = _Instruction(
                _merged(x, code), x.argval, x.arg or 0, effect, line, None if jumps else last
            )
        found[x.offset] = last
    return found


def _merged(x: dis.Instruction, code: CodeType) -> str:
    op = x.opname
    if op.startswith("LOAD_FAST") and x.argval in (*code.co_cellvars, *code.co_freevars):
        op = "LOAD_CLOSURE"  # Python 3.13 dropped that name. It pushes the cell, not its value.
    if op in _IDLE:
        return ""
    if op.startswith("LOAD_FAST"):
        return "LOAD_FAST" if isinstance(x.argval, str) else "LOAD_FAST_PAIR"
    if op.startswith("POP_JUMP") or op in ("TO_BOOL", "UNARY_NOT"):
        return "POP_TOP" if op.endswith("NONE") else "TEST"
    if op == "BINARY_OP" and x.argrepr == "[]":
        return "BINARY_SUBSCR"
    if op == "FORMAT_SIMPLE" or (op == "FORMAT_VALUE" and not x.arg):
        return "BUILD_STRING"
    if op.startswith(("LIST_", "SET_UPDATE", "DICT_")) and x.arg == 1:
        return "EXTEND"
    if op in _BUILDING or x.argrepr == "INTRINSIC_LIST_TO_TUPLE":
        return "BUILD"
    return "OPAQUE" if op in _OPAQUE else op


class Observer:
    """Fills `log` with what one call of a function does on this thread.

    The collector must be paused from when the log is made until it is closed.
    """

    def __init__(self, log: AccessLog) -> None:
        self.log = log
        self._listings: dict[int, tuple[CodeType, dict[int, _Instruction]]] = {}
        self._outer: Any = None
        self._paused = False

    def call(self, f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls `f`. The trace function of a debugger or a coverage tool goes on working."""
        _look_behind(self.log, f)
        self._outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 needs one before it starts tracing.
        sys._getframe().f_trace_opcodes = False
        gc.callbacks.append(self.log.before_collection)
        try:
            sys.settrace(self._on_call)
            result = f(*args, **kwargs)
        finally:
            if (last := sys.gettrace()) in (self._on_call, None):
                sys.settrace(self._outer)
            gc.callbacks.remove(self.log.before_collection)
        if last != self._on_call:
            self.log.give_up("a debugger")
        self.log.escape(result)
        return result

    def unwatched(self, f: Callable[..., T], *args: Any) -> T:
        """Calls `f`, which reads none of the step's state, at nearly full speed."""
        if self._paused or sys.gettrace() != self._on_call:
            return f(*args)
        # From Python 3.12 on, turning tracing off would end the events of running frames.
        lifted = sys.version_info < (3, 12) and self._outer is None
        try:
            self._paused = True
            if lifted:
                sys.settrace(None)
            return f(*args)
        finally:
            if lifted and sys.gettrace() is None:
                sys.settrace(self._on_call)
            self._paused = False

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        theirs = self._outer and self._outer(frame, event, None)
        if self._outer and sys.gettrace() is self._outer:  # That of coverage.py installs itself.
            sys.settrace(self._on_call)
        if self._paused:
            return theirs
        module, caller = frame.f_globals.get("__name__", ""), _shadow_of(frame.f_back)
        top = caller.stack[-1] if caller and caller.stack else None
        if top is _PRINTING or module in _BYSTANDERS:
            self._paused = True
            return _Frame(frame, theirs, self._resume)
        # The standard library is followed only where it works for code that is.
        if is_watched(module) and (caller or not _is_pythons(module)):
            if id(code := frame.f_code) not in self._listings:
                self._listings[id(code)] = code, _listing(code)
            frame.f_trace = shadow = _Shadow(frame, theirs, self.log, self._listings[id(code)][1])
            frame.f_trace_opcodes = True
            return shadow
        awaited = type(top) is Unknown and top.code is frame.f_code
        return _Frame(frame, theirs, _hand_over) if awaited else theirs

    def _resume(self, *_: object) -> None:
        self._paused = False


@functools.cache
def _is_pythons(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names and places.is_library(module)


def _shadow_of(frame: FrameType | None) -> "_Shadow | None":
    return frame.f_trace if frame and type(frame.f_trace) is _Shadow else None


def _has_returned(frame: FrameType) -> bool:
    """Yields and exceptions cause the event "return" too."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RETURN_VALUE", "RETURN_CONST")


def _hand_over(frame: FrameType, value: Any) -> bool:
    """Gives the result of `frame` to the shadow of its caller, if that waits for it."""
    caller = _shadow_of(frame.f_back)
    top = caller.stack[-1] if caller and caller.stack else None
    if caller is None or type(top) is not Unknown or top.code is not frame.f_code:
        return False
    if _has_returned(frame):
        caller.stack[-1] = value
    return True


class _Frame:
    """The trace function of a frame. It passes events on to that of another tool, `theirs`."""

    def __init__(
        self, frame: FrameType, theirs: Any, on_return: Callable[[FrameType, Any], object]
    ) -> None:
        frame.f_trace_lines = theirs is not None
        self._theirs, self._on_return = theirs, on_return

    def __call__(self, frame: FrameType, event: str, value: Any) -> Self:
        if event == "return":
            self._on_return(frame, value)
        if self._theirs is not None:
            self._theirs = self._theirs(frame, event, value) or self._theirs
        return self


class _Shadow(_Frame):
    """Follows the instructions of one frame. Below the bottom of its stack, all is unknown."""

    def __init__(
        self, frame: FrameType, theirs: Any, log: AccessLog, listing: dict[int, _Instruction]
    ) -> None:
        super().__init__(frame, theirs, lambda *_: None)
        self.stack: list[Any] = []
        self._log, self._listing = log, listing
        self._last: _Instruction | None = None
        self._expected: _Instruction | None = None
        self._cells: set[str] = set()

    def __call__(self, frame: FrameType, event: str, value: Any) -> Self:
        try:
            if event == "opcode":
                if (x := self._listing[frame.f_lasti]) is not self._last:
                    if self._expected is not x and self._expected is not None:
                        self._log.give_up("code that was not traced")
                    self._last, self._expected = x, x.successor
                    if x.op:
                        self._step(frame, x)
                return self
            if event == "exception":
                self._expected = None
                self._log.escape(*self._pop(len(self.stack)))
            elif event == "return":
                if _has_returned(frame) and self._last is not self._listing[frame.f_lasti]:
                    self._log.give_up("code that was not traced")
                if not _hand_over(frame, value):
                    self._log.escape(value)
        except Exception as error:  # The step must not fail because of its observer.
            self._log.give_up(f"code that could not be followed ({error!r})")
        return self if event == "opcode" else super().__call__(frame, event, value)

    def _pop(self, count: int) -> list[Any]:
        if (start := len(self.stack) - count) < 0:
            self.stack[:0], start = [_UNKNOWN] * -start, 0
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _step(self, frame: FrameType, x: _Instruction) -> None:
        """Does to the shadow stack what `x` is about to do to the real one."""
        log, pop, push = self._log, self._pop, self.stack.append
        op, name, arg, effect, log.line, _ = x
        match op:
            case "LOAD_FAST":
                push(frame.f_locals.get(name, _UNKNOWN))
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                push(name)
            case "STORE_FAST" | "POP_TOP" | "RETURN_VALUE" | "STORE_FAST_STORE_FAST":
                del self.stack[min(-1, effect) :]
            case "LOAD_ATTR" | "LOAD_METHOD":
                self.stack += [_NULL, self._getattr(frame, pop(1)[0], name)][-1 - effect :]
            case "TEST":
                log.measure(pop(1)[0])
                self.stack += [_UNKNOWN] * (1 + effect)
            case "CALL" | "CALL_KW":
                given = pop(arg + 2 + (op == "CALL_KW"))[: arg + 2]
                push(self._call(frame, *[each for each in given if each is not _NULL]))
            case "OPAQUE":
                push(log.escape(*pop(1 - effect)))
            case "GET_ITER":
                log.escape(*pop(1), by_loop=True)
                push(_UNKNOWN)
            case "BUILD":
                push(Unknown(parts=pop(1 - effect)))
            case "LOAD_NAME" if name in frame.f_locals:
                push(frame.f_locals[name])
            case "LOAD_GLOBAL" | "LOAD_NAME":
                found = log.item(frame.f_globals, name)
                found = frame.f_builtins.get(name, found) if found is MISSING else found
                self.stack += [_NULL, found][-effect:]
            case "LOAD_DEREF" | "STORE_DEREF" | "DELETE_DEREF":
                found = frame.f_locals.get(name, MISSING)
                if name not in self._cells and name in frame.f_code.co_freevars:
                    self._cells.add(name)
                    log.cell(frame, name, found, write=op == "STORE_DEREF")
                pop(op == "STORE_DEREF")
                self.stack += [found] * (op == "LOAD_DEREF")
            case "BINARY_SUBSCR":
                push(self._special(frame, "__getitem__", *pop(2)))
            case "CONTAINS_OP":
                self._special(frame, "__contains__", *reversed(pop(2)))
                push(_UNKNOWN)
            case "PUSH_NULL":
                push(_NULL)
            case "LOAD_FAST_PAIR":
                self.stack += [frame.f_locals.get(each, _UNKNOWN) for each in name]
            case "STORE_FAST_LOAD_FAST":
                (stored,) = pop(1)
                push(stored if name[0] == name[1] else frame.f_locals.get(name[1], _UNKNOWN))
            case "COPY" | "SWAP":
                top = pop(arg)
                self.stack += [*top, top[0]] if op == "COPY" else [top[-1], *top[1:-1], top[0]]
            case "STORE_GLOBAL" | "DELETE_GLOBAL":
                pop(-effect)
                log.item(frame.f_globals, name, write=op == "STORE_GLOBAL")
            case "LOAD_SUPER_ATTR":
                parent = self._call(frame, *pop(3))
                self.stack += [_NULL, self._getattr(frame, parent, name)][-3 - effect :]
            case "STORE_ATTR":
                value, owner = pop(2)
                self._special(frame, "__setattr__", owner, name, value)
            case "DELETE_ATTR":
                log.attribute(pop(1)[0], name)
            case "STORE_SUBSCR":
                value, owner, key = pop(3)
                self._special(frame, "__setitem__", owner, key, value)
            case "CALL_FUNCTION_EX":
                f, packed, *keywords = (each for each in pop(1 - effect) if each is not _NULL)
                log.look_at(packed, *keywords)
                spread = packed if type(packed) is tuple else (packed,)
                push(self._call(frame, f, *spread, *keywords, exact=False))
            case "EXTEND":
                log.look_at(*(both := pop(2)))
                push(Unknown(parts=both))
            case "UNPACK_SEQUENCE" if self.stack and type(self.stack[-1]) is tuple:
                self.stack += reversed(pop(1)[0])
            case "BUILD_STRING":  # Names and keys are often made by f-strings.
                pieces = pop(1 - effect)
                plain = all(type(piece) in ATOMS for piece in pieces)
                push("".join(map(format, pieces)) if plain else log.escape(*pieces))
            case "IMPORT_NAME":  # The module may not exist yet, so its name stands for it.
                relative = "." * pop(2)[0] + name
                push(importlib.util.resolve_name(relative, frame.f_globals.get("__package__")))
            case "IMPORT_FROM":
                (module,) = pop(1)
                self.stack += module, self._getattr(frame, sys.modules.get(module), name)
            case "MATCH_CLASS":
                subject, cls, names = pop(3)
                log.escape(subject, *pop(len(self.stack)))
                for each in (*getattr(cls, "__match_args__", ()), *names):
                    log.ask_suspects(each, optional=True)
            case _:
                log.escape(*pop(len(self.stack)))
                if op not in _RESETTING:
                    log.give_up(f"the instruction {op}")

    def _special(self, frame: FrameType, method: str, x: Any, *args: Any) -> Any:
        """What an operator gives, which calls `x.method(*args)`."""
        if type(x) is Unknown:
            if method == "__setattr__":
                self._log.attribute(x, args[0], write=True)
        elif is_a(found := self._log.inherited(type(x).__mro__, method), _METHODS):
            return self._call(frame, found, x, *args)
        return self._log.escape(x, *args)

    def _getattr(self, frame: FrameType, x: Any, name: str, *, hooks: bool = True) -> Any:
        """`x.name`, as far as that is known without running any Python."""
        x = places.behind(x) if type(x) in weakref.ProxyTypes else x
        log, mro = self._log, type(x).__mro__
        hook = log.inherited(mro, "__getattribute__", noted=False) if hooks else None
        if type(hook) is FunctionType:
            return self._call(frame, hook, x, name)
        found, instance, cls = log.attribute(x, name)
        if found is MISSING:
            if is_a(x, types.ModuleType) and "__getattr__" in vars(x):
                return self._call(frame, vars(x)["__getattr__"], name)
            if log.inherited(mro, "__getattr__") is MISSING:
                return _UNKNOWN
            return self._special(frame, "__getattr__", x, name)
        if cls is None:
            return found
        if is_a(found, _METHODS):
            return found if instance is None else MethodType(found, instance)
        if (get := log.inherited(type(found).__mro__, "__get__", noted=False)) is MISSING:
            return found
        if type(found) is staticmethod:
            return found.__func__
        if type(found) is classmethod and type(found.__func__) is FunctionType:
            return MethodType(found.__func__, cls)
        if type(get) is FunctionType:
            return self._call(frame, get, found, instance, cls)
        if is_a(found, property) and instance is not None:
            return self._call(frame, found.fget, instance)
        return log.escape(found, instance)

    def _call(self, frame: FrameType, f: Any, *args: Any, exact: bool = True) -> Any:
        """What `f(*args)` will return. Watched code shows for itself what it does with `args`.

        Unless they are `exact`, `args` only have all that the real arguments are made of.
        """
        log = self._log
        if type(f) is MethodType:
            return self._call(frame, f.__func__, f.__self__, *args, exact=exact)
        if type(f) is FunctionType:
            _look_behind(log, f)
            if f.__defaults__ and runs_watched(f):
                log.note(f, places.SLOT, _DEFAULTS, name=f.__name__)
            if f.__globals__.get("__name__") in _DECORATORS and hasattr(f, "__wrapped__"):
                self._call(frame, f.__wrapped__, *args, exact=False)
            elif not runs_watched(f):
                _give_to_library(log, f, args)
            return _UNKNOWN if f.__code__.co_flags & _RESUMABLE else Unknown(code=f.__code__)
        if type(f) is functools.partial:
            log.look_at(f.keywords)
            return self._call(frame, f.func, *f.args, *args, f.keywords, exact=False)
        if type(call := log.inherited(type(f).__mro__, "__call__")) is FunctionType:
            _look_behind(log, f)
            return self._call(frame, call, f, *args, exact=exact)
        if f is print:
            return _PRINTING
        if f is operator.attrgetter and exact and all(type(name) is str for name in args):
            return f(*args)
        if f is functools.partial and args and runs_watched(args[0]):
            return _UNKNOWN
        if id(f) in _BLIND:
            return Unknown(parts=args)
        if f is enumerate or f is zip or f is reversed:
            return log.escape(*args, by_loop=True)
        if is_a(f, type) and log.inherited(f.__mro__, "__new__") is object.__new__:
            self._call(frame, log.inherited(f.__mro__, "__init__"), _UNKNOWN, *args, exact=False)
            return Unknown(parts=args)
        if is_a(f, _BUILTINS) and not is_a(f.__self__, (types.ModuleType, types.NoneType)):
            args = (f.__self__, *args)
        if exact and (found := self._builtin(frame, f, args)) is not MISSING:
            return found
        if f is str.format or f is str.format_map:
            f = getattr(args[0], f.__name__, f)
        elif hasattr(type(f), "cache_info"):
            _use_cache(log, f)
        return log.escape(f, *args)

    def _builtin(self, frame: FrameType, f: Any, args: tuple[Any, ...]) -> Any:
        """What a function in C will return, or `MISSING` if it is not one of those known here."""
        log = self._log
        if type(f) is weakref.ref:
            return f()
        if not (f is type or f is super or is_a(f, (*_BUILTINS, *_METHODS))):
            return MISSING
        if args and type(variable := args[0]) is contextvars.ContextVar:
            found = log.note(variable, places.VARIABLE, name=variable.name)
            return found if f.__name__ == "get" else MISSING
        if vars(builtins).get(f.__name__, f) is not f:  # Such as `Tensor.type`.
            return MISSING
        match f.__name__, args:
            case "getattr" | "hasattr" | "__getattribute__", (x, name, *rest):
                log.escape(*rest)
                if type(name) is not str:
                    return log.any_attribute(x)
                if type(x) is Unknown and (rest or f is hasattr):
                    log.ask_suspects(name, optional=True)
                found = self._getattr(frame, x, name, hooks=f.__name__ != "__getattribute__")
                return _UNKNOWN if f is hasattr else found
            case "setattr", (x, str() as name, value):
                return self._special(frame, "__setattr__", x, name, value)
            case "__setattr__", (x, str() as name, value):
                setter = log.attribute(x, name, write=True)[0]
                return log.escape(value) if is_a(setter, property) else None
            case "setattr" | "delattr" | "__setattr__" | "__delattr__", (x, *_):
                return log.any_attribute(x)
            case "globals", ():
                return frame.f_globals
            case "locals" | "vars", ():
                frame.f_trace_opcodes = False  # Reading `f_locals` again would change the result.
                log.give_up("a call of locals()")
            case "vars", (x,):
                return self._getattr(frame, x, "__dict__", hooks=False)
            case "super", ():
                first = frame.f_locals[frame.f_code.co_varnames[0]]
                return super(frame.f_locals["__class__"], first)
            case _ if not args or type(args[0]) is Unknown:
                return MISSING
            case "type" | "super", (*_, x) if len(args) < 3 and type(x) is not Unknown:
                return f(*args)
            case "len", (x,) if is_a(x, (*CONTAINERS, *BUFFERS)):
                log.measure(x)
                return _UNKNOWN
            case "__contains__", (x, key) if _is_lookup(x, key):
                return log.note(x, places.HAS_KEY, key, name=key)
            case "get" | "__getitem__", (x, key, *rest) if _is_lookup(x, key):
                found = log.item(x, key)
                if found is MISSING and not rest and type(x) is not dict:
                    log.look_at(x)  # A defaultdict makes the item.
                return found if found is not MISSING else rest[0] if rest else _UNKNOWN
            case "__setitem__", (x, key, _) if _is_lookup(x, key):
                log.item(x, key, write=True)
                return None
            case "items" | "values" | "keys", (x,) if is_a(x, dict):
                return log.escape(x, by_loop=True)
            case "append", (x, _) if is_a(x, list):
                log.append(x)
                return None
            case "__getitem__", (x, i) if type(x) is list and type(i) is int:
                return log.note(x, places.INDEX, i)
            case "__getitem__", (x, i) if type(x) is tuple and type(i) is int:
                return x[i] if -len(x) <= i < len(x) else _UNKNOWN
        return MISSING


def _is_lookup(x: Any, key: Any) -> bool:
    """Whether `x` is a dict in which `key` can be looked up without running Python."""
    return is_a(x, dict) and (type(key) in ATOMS or type(key) is type)


def _use_cache(log: AccessLog, f: Any) -> None:
    """A function under `functools.lru_cache` returns what it holds, until that is cleared."""
    for held in (x for x in gc.get_referents(f) if x is not places.namespace(f)):
        if type(held) is dict and held and f.cache_info().currsize != f.cache_info().maxsize:
            log.note(held, places.ITEM, next(iter(held)), name=f.__name__)
        log.escape(tuple(held.values()) if type(held) is dict else held)


def _look_behind(log: AccessLog, f: Any) -> None:
    """Notes the arguments of each `partial` that `f` wraps, since no shadow sees it called."""
    while type(f) is functools.partial or places.is_ours(f) or type(f) is FunctionType:
        if type(f) is not functools.partial:
            f = None if runs_watched(f) else getattr(f, "__wrapped__", None)
            continue
        log.look_at(f.keywords)
        if type(f.func) is not FunctionType:
            log.escape(f)
        elif not runs_watched(f.func):
            _give_to_library(log, f.func, (*f.args, *f.keywords.values()))
        f = f.func


def _give_to_library(log: AccessLog, f: FunctionType, args: tuple[Any, ...]) -> None:
    module = f.__globals__["__name__"]
    if (module, f.__name__) == ("fshard.transforms.debug", "debug"):
        log.escape(*args[1:])  # Its callback runs with the plan, and sees that call's state.
    elif module.startswith("fshard.transforms.") and f.__code__.co_name in _TRANSFORMED:
        log.lend(*args)
    else:
        log.escape(*args)
