"""From `Trainer.fit` to the update, each call goes down the floors or into what was passed in."""

import inspect
import sys
from functools import cache, partial

import unifreeze as uf
from core.test_floors import BACKEND, CORE
from support import conv_spec, images


def module_of(frame):
    return frame.f_globals.get("__name__", "")


def is_ours(module):
    return module.startswith("unifreeze")


@cache
def floor_of(module):
    package, name, *_ = [*module.split("."), ""]
    floors = CORE if package == "unifreeze" else BACKEND
    return package, next(depth for depth, names in enumerate(floors) if name in names)


def goes_down(caller, callee):
    """A backend stands on the core's `ops`, and the core calls it only through the protocol."""
    (package, depth), (other, other_depth) = floor_of(caller), floor_of(callee)
    if package == other:
        return other_depth >= depth
    return other == "unifreeze" and other_depth >= floor_of("unifreeze.ops")[1]


def code_of(function):
    for wrapper in ("func", "fget", "__func__", "__wrapped__"):  # a partial, a property, ...
        function = getattr(function, wrapper, function)
    return getattr(function, "__code__", None)


def is_among(code, given, depth=2):
    """Whether a function is one of these, or was stored in one of our objects among them."""
    for each in given:
        if inspect.isroutine(each) or isinstance(each, partial):
            if code_of(each) is code:
                return True
        elif depth and is_ours(type(each).__module__):
            held = each if isinstance(each, tuple) else getattr(each, "__dict__", {}).values()
            if is_among(code, held, depth - 1):
                return True
    return False


def arguments_of(frame):
    code = frame.f_code
    names = *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars
    return [frame.f_locals.get(name) for name in names]


def declarations():
    """The code of each inherited or overriding method, with each module that declares it."""
    modules = [module for name, module in list(sys.modules.items()) if is_ours(name)]
    classes = {x for module in modules for x in vars(module).values() if inspect.isclass(x)}
    return {
        (code_of(inspect.getattr_static(cls, name)), base.__module__)
        for cls in classes
        if is_ours(cls.__module__)
        for base in cls.__mro__[1:]
        for name in vars(base).keys() - {"__init__"}
    }


def calls_that_turn_back(action):
    """Each call that goes up, to a function that the caller was neither given nor promised."""
    upward = set()
    seen = set()

    def watch(frame, event, _):
        caller = frame.f_back
        if event != "call" or not (is_ours(module_of(frame)) and is_ours(module_of(caller))):
            return
        code = frame.f_code
        seen.add(module_of(frame))
        if goes_down(module_of(caller), module_of(frame)) or code.co_flags & inspect.CO_GENERATOR:
            return  # a generator comes here whenever it is asked for its next item
        if not is_among(code, arguments_of(caller)):
            upward.add((module_of(caller), code))

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    declared = declarations()

    def is_promised(caller, code):
        homes = [home for each, home in declared if each is code]
        is_loss = code.co_name == "__float__"  # a step gives a `SupportsFloat`
        return is_loss or any(not is_ours(home) or goes_down(caller, home) for home in homes)

    return {(a, code.co_qualname) for a, code in upward if not is_promised(a, code)}, seen


def test_no_call_of_a_cached_fit_turns_back(uf_engine):
    trainer = uf.Trainer(uf.build(conv_spec(), engine=uf_engine).freeze("stem"))
    found, seen = calls_that_turn_back(lambda: trainer.fit(images(), epochs=2, batch_size=4))
    assert found == set()
    assert {"unifreeze._cache._session", f"unifreeze_{uf_engine}._step._update"} <= seen


def test_a_call_into_an_object_of_a_higher_floor_is_seen():
    lower, upper = {"__name__": "unifreeze._state"}, {"__name__": "unifreeze._block"}
    exec("def reach(owner): owner.back()\ndef call(given): given()", lower)
    exec("class Owner:\n    def back(self): pass", upper)
    owner = upper["Owner"]()
    reached, _ = calls_that_turn_back(lambda: lower["reach"](owner))
    assert reached == {("unifreeze._state", "Owner.back")}
    assert calls_that_turn_back(lambda: lower["call"](owner.back))[0] == set()
