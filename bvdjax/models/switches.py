"""Putting a model in training or evaluation mode, by the arguments and fields that do so.

The usual names are taken at their word. Any other flag is judged by what it does: it is a switch
if flipping it makes the model draw random numbers or update its state.
"""

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from inspect import Parameter

import flax.linen as nn
import jax
from flax.errors import ModifyScopeVariableError

from bvdjax import checks
from bvdjax.models.calls import with_own_axes
from bvdjax.models.program import KEY, ModelGraph, steps_behind
from bvdjax.types import Inputs, PyTree, Variables

# By the name of an argument or a field, its value in training and its value in evaluation.
type Switches = Mapping[str, tuple[object, object]]

# `(variables, x, key, training, switches' values)` to what the model returns, and new variables.
type Call = Callable[
    [Variables, Inputs, jax.Array, bool, dict[str, object]], tuple[PyTree, Variables]
]

ON, OFF = (True, False), (False, True)
USUAL = dict.fromkeys(["train", "training", "is_train", "is_training"], ON) | dict.fromkeys(
    ["deterministic", "use_running_average", "inference"], OFF
)

_TRAINING_WORDS = "train|training|dropout"
_EVALUATION_WORDS = "eval|evaluate|evaluating|evaluation|test|testing|infer|inference|deterministic"
_ADVICE = "Pass its adapter, such as from_linen, switches={name: (in training, in evaluation)}."


class Modes:
    """A model's forward pass in either mode. Evaluating never traces training mode.

    Args:
        call: Runs the model with the given values of its switches.
        parameters: Those of the model's `__call__`.
        fields: The model's fields, by name.
        stated: The user's switches. If there are any, even `{}`, nothing else is judged.
    """

    def __init__(
        self,
        call: Call,
        parameters: Mapping[str, Parameter],
        fields: Mapping[str, object],
        stated: Switches | None,
    ) -> None:
        self._call: Call = with_own_axes(call)
        self._parameters = parameters
        defaults = {**fields, **{name: p.default for name, p in parameters.items()}}
        switches = {}
        for name, value in defaults.items():
            last = name.rpartition(".")[2]  # as of "config.deterministic"
            can_switch = name in parameters or isinstance(value, int if "." in name else int | None)
            if last in USUAL and can_switch:
                switches[name] = USUAL[last]
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and (values := _by_its_name(name)):
                switches.setdefault(name, values)
        self._named = switches | _checked(stated, defaults, parameters)
        self._flags = {
            name: value
            for name, value in defaults.items()
            if isinstance(value, bool) and name not in self._named
        }
        # The switches found by judging, for evaluation (False) and for training (True).
        self._judged: dict[bool, Switches] = {} if stated is None else {False: {}, True: {}}

    def values(self, training: bool, more: Switches | None = None) -> dict[str, object]:
        """The values in one mode of the switches that are known by name, and of any `more`."""
        switches = {**self._named, **(more or {})}
        return {name: pair[0 if training else 1] for name, pair in switches.items()}

    def __call__(
        self, variables: Variables, x: Inputs, key: jax.Array, training: bool
    ) -> tuple[PyTree, Variables]:
        if False not in self._judged:
            self._judged[False] = self._evaluation_switches(variables, x, key)
        if training and True not in self._judged:
            self._judged[True] = self._training_switches(variables, x, key)
        try:
            values = self.values(training, self._judged[training])
            return self._call(variables, x, key, training, values)
        except ModifyScopeVariableError as error:
            raise ValueError(f"The model changes its state when evaluated. {_ADVICE}") from error

    def _activity(self, arguments: tuple[PyTree, ...], training: bool, more: Switches) -> int:
        """How many random draws and updates of state a pass makes."""
        values = self.values(training, more)
        try:
            program = ModelGraph(
                lambda v, x, key: self._call(v, x, key, training, values), *arguments
            )
        except ModifyScopeVariableError:
            return 1
        returned, variables = program.results
        steps = steps_behind(jax.tree.leaves(returned))
        draws = sum(s.contains("random_bits") and KEY in s.outputs[0].sources for s in steps)
        state = jax.tree.leaves({**variables, "params": None})
        return draws + sum(value.varies for value in state)

    def _activity_if_it_runs(
        self, arguments: tuple[PyTree, ...], training: bool, more: Switches
    ) -> int | None:
        try:
            return self._activity(arguments, training, more)
        except Exception:  # the flag asks for other weights or inputs, and so it is no switch
            return None

    def _evaluation_switches(self, *arguments: PyTree) -> Switches:
        """The flags that must be flipped for evaluation to be deterministic."""
        if not self._activity(arguments, False, {}):
            return {}
        for count in 1, 2:
            for names in itertools.combinations(self._flags, count):
                flipped = {name: (self._flags[name], not self._flags[name]) for name in names}
                if self._activity_if_it_runs(arguments, False, flipped) == 0:
                    return flipped
        raise ValueError(
            "The model draws random numbers or changes its state when it is evaluated. Give it an "
            "argument `train`, and switch its dropout and BatchNorm by that. If it has a switch "
            f"already: {_ADVICE} To evaluate it with one fixed draw, pass switches={{}}."
        )

    def _training_switches(self, *arguments: PyTree) -> Switches:
        """The evaluation switches, and flags that leave dropout or BatchNorm idle unflipped."""
        switches = dict(self._judged[False])
        activity = functools.partial(self._activity_if_it_runs, arguments)
        for name, value in self._flags.items():
            if name in switches or self._describes_the_model(name):
                continue
            flipped = switches | {name: (not value, not value)}
            if not activity(False, flipped) or activity(True, flipped) == activity(True, switches):
                continue
            if not self._is_named_like_a_switch(name):
                raise ValueError(
                    f"With {name}={value} the model's dropout or BatchNorm is idle in training. If "
                    f"{name} is its switch, pass its adapter, such as from_linen, switches="
                    f"{ {name: (not value, value)} }. To leave it so, pass switches={{}}."
                )
            switches[name] = not value, value
        self._warn_of_idle_dropout(arguments, switches)
        return switches

    def _is_named_like_a_switch(self, name: str) -> bool:
        """A field such as `dropout` is not: it may as well say whether the model has any."""
        words = set(re.split(r"[_.]", name)) - (set() if name in self._parameters else {"dropout"})
        return any(re.fullmatch(f"{_TRAINING_WORDS}|{_EVALUATION_WORDS}", word) for word in words)

    def _describes_the_model(self, name: str) -> bool:
        """Whether a flag says what the model is, as `use_dropout` does, and not its mode."""
        is_field = name not in self._parameters
        return "pretrained" in name or (is_field and bool(re.search(r"\b(use|has|with)_", name)))

    def _warn_of_idle_dropout(self, arguments: tuple[PyTree, ...], switches: Switches) -> None:
        idle = []

        def watch(
            method: Callable[..., PyTree], args: PyTree, kwargs: PyTree, at: PyTree
        ) -> PyTree:
            result = method(*args, **kwargs)
            if isinstance(at.module, nn.Dropout) and at.method_name == "__call__":
                rate = at.module.rate
                idle.append(isinstance(rate, float) and rate > 0 and any(result is a for a in args))
            return result

        with nn.intercept_methods(watch):
            self._activity(arguments, True, switches)
        if idle and all(idle):
            checks.warn(
                f"The model's dropout stays off in training. If it has a switch: {_ADVICE} If that "
                "is meant, pass switches={}."
            )


def _by_its_name(name: str) -> tuple[bool, bool] | None:
    """The values of a required argument such as `is_eval` or `train_mode`."""
    for words, values in (_TRAINING_WORDS, ON), (_EVALUATION_WORDS, OFF):
        if re.fullmatch(rf"((is|in|at|do|use|enable)_)?({words})(_(mode|phase|time|flag))?", name):
            return values
    return None


def _checked(
    stated: Switches | None, known: Mapping[str, object], parameters: Mapping[str, Parameter]
) -> dict[str, tuple[object, object]]:
    takes_any = any(p.kind == Parameter.VAR_KEYWORD for p in parameters.values())
    for name, values in (stated or {}).items():
        if not (isinstance(values, tuple | list) and len(values) == 2):
            raise ValueError(
                f"switches has {values!r} for {name}. Give its value in training and its value in "
                f"evaluation, as in switches={{{name!r}: (True, False)}}."
            )
        if name not in known and not takes_any:
            raise ValueError(
                f"switches names {name}, but the model has no such argument or field. It has: "
                f"{', '.join(known)}."
            )
    return dict(stated or {})
