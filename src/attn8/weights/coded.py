"""A weight that owns its codes, and to all other code is a tensor of floats."""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from attn8.spec.dtypes import DTYPE_NUMBERS, NUMBERED_DTYPES
from attn8.spec.weight_format import DTYPES, Form, stored_bits
from attn8.stored import BUILDERS, reduced
from attn8.torch_private import (
    is_traced,
    no_function_handling,
    operator_name,
    refuse_as_data,
    tensor_without_data,
    tree_map,
    with_aliasing_of,
    written_arguments,
)
from attn8.weights import coding, format_1
from attn8.weights.history import History
from attn8.weights.validate import checked_form, require_length, require_whole

_TRACED_VIEWS = ("detach", "alias", "t", "transpose", "permute")
_NOT_FINITE = "a weight in 8 bits holds only finite numbers; call attn8.remove first"
_NO_DATA = (
    "a weight in 8 bits cannot be a float tensor's data; assign the parameter itself, or "
    "weight.data.clone()"
)
_data: Any = Tensor.data
_writing = threading.RLock()  # A write reads the whole weight, and would undo another's.

_library = torch.library.Library("attn8", "FRAGMENT")
_library.define("decode(Tensor codes, int[] form, int dtype, Tensor? rows) -> Tensor")


class CodedWeight(Tensor):
    """Reading it decodes it, and writing to it codes it again. Its views share its codes."""

    form: Form
    history: History
    # Its shape, its dtype and whether it is on a CPU, which guards read faster here than in torch.
    description: tuple[tuple[int, ...], torch.dtype, bool]
    _is_of_one_that_trains = False  # As the `data` of a parameter that has a gradient is.
    # Runs a product with one on the codes, or returns None. `products` sets it.
    run_product: ClassVar[Callable[[str, Any, dict[str, Any]], Tensor | None]]

    __torch_function__ = no_function_handling

    def __new__(cls, weight: "CodedWeight", requires_grad: bool = False) -> Any:
        """accelerate makes parameters so."""
        return nn.Parameter(weight, requires_grad)

    @classmethod
    def around(
        cls, codes: Tensor, form: Form, dtype: torch.dtype, view: Any = None,
        history: History | None = None,
    ) -> Any:  # fmt: skip
        """A view is the shape, strides and offset that it would have in the dense weight."""
        shape, *rest = view or (form.shape,)
        self = tensor_without_data(cls, shape, dtype, codes.device, *rest)
        self.codes, self.form, self.history = codes, form, history or History()
        self.description = tuple(shape), dtype, codes.is_cpu
        return self

    @classmethod
    def of(cls, weight: Tensor, form: Form) -> "CodedWeight | None":
        """None for numbers that 8 bits cannot hold."""
        codes = coding.encode(weight, form)
        return cls.around(codes, form, weight.dtype) if coding.is_finite(codes, form) else None

    @classmethod
    def stored(cls, codes: Tensor, like: Tensor, name: str, is_trusted: bool = False) -> Any:
        """From the bytes of a state dict, in the shape and float type of another tensor."""
        codes = codes if codes.is_contiguous() and codes.data_ptr() % 4 == 0 else codes.clone()
        version, form = checked_form(codes, like.shape, name)
        if version == 1:
            return cls.around(format_1.upgraded(codes, form, name), form, like.dtype)
        require_length(codes, form.bytes_at(stored_bits(codes)), form, name)
        if not is_trusted:
            require_whole(codes, form, name)
        return cls.around(codes, form, like.dtype)

    @functools.cached_property
    def codes(self) -> Tensor:
        """Only a pickle of format 1 lacks them at first: torch may read its bytes after it."""
        with _writing:
            own = vars(self)
            if "codes" not in own:  # Another thread may have been first.
                own["codes"] = format_1.current(own["_older_codes"], self.form)
                del own["_older_codes"]
            return own["codes"]  # type: ignore[no-any-return]

    @property
    def is_whole(self) -> bool:
        return self.shape == self.form.shape and self.is_contiguous() and not self.storage_offset()

    @property
    def bits(self) -> int:
        return self.form.bits_of(self.codes)

    @property
    def held_bytes(self) -> int:
        """Of its codes, and of what writes have left beside them."""
        return self.codes.nbytes + self.history.nbytes

    def matrix_codes(self, transposed: bool) -> Tensor | None:
        """If this is one whole matrix, whose outputs are its last axis where it is transposed."""
        form, order = self.form, -1 if transposed else 1
        strides = (1, form.outputs) if form.transposed else (form.inputs, 1)
        if form.filters or self.shape[::order] != form[:2] or self.stride()[::order] != strides:
            return None
        if not form.experts:
            return self.codes
        index, rest = divmod(int(self.storage_offset()), form.outputs * form.inputs)
        return None if rest else self.codes.view(form.experts, -1)[index]

    def decoded(self, rows: Tensor | None = None) -> Tensor:
        if (floats := self.history.floats) is None:
            form, dtype = [int(x) for x in self.form], DTYPE_NUMBERS[self.dtype]
            is_eager = type(self.codes) is Tensor and not is_traced() and self.codes.is_cpu
            decode = _decode if is_eager else torch.ops.attn8.decode.default
            dense: Tensor = decode(self.codes, form, dtype, rows)
        else:
            dense = floats.clone() if rows is None else floats.index_select(0, rows)
        return dense if rows is not None or self.is_whole else dense.as_strided(*_view_of(self))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, operator_name(func)
        is_lookup = name == "embedding" and type(args[0]) is CodedWeight
        if is_lookup and (rows := args[0]._rows(name, args[1:])) is not None:
            return rows  # Each step of decoding asks, so this comes first.
        if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
            return out  # Inference mode hands composite operators over whole.
        if any(type(x) is CodedWeight for x in _flat(written_arguments(func, args, kwargs))):
            with _writing:
                return _write(func, args, kwargs)
        own = args[0] if args and type(args[0]) is CodedWeight else None
        if own is not None and func.is_view:
            out = own._view(func, args[1:], kwargs)
        elif own is not None and name == "_to_copy":
            out = own._copy(kwargs.get("dtype") or own.dtype, kwargs)
        elif own is not None and name in ("index", "index_select"):
            out = own._rows(name, args[1:])
        else:
            out = cls.run_product(name, args, kwargs)
        return func(*tree_map(decoded, args), **tree_map(decoded, kwargs)) if out is None else out

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if type(self.codes) is not Tensor and operator_name(func) not in _TRACED_VIEWS:
            return None
        dense = torch.empty(self.form.shape, dtype=self.dtype, device="meta")
        found = func(dense.as_strided(*_view_of(self)), *args, **kwargs)
        if any(x.dtype != self.dtype for x in _flat([found])):
            return None
        with torch.inference_mode(self.is_inference()):
            out = tree_map(
                lambda x: self.around(self.codes, self.form, x.dtype, _view_of(x), self.history),
                found,
            )
            return with_aliasing_of(func, (self, *args), kwargs, out)

    def _copy(self, dtype: torch.dtype, options: dict[str, Any]) -> Any:
        if not self.is_whole or dtype not in (*DTYPES, torch.float64):
            return None
        device, is_async = options.get("device") or self.device, options.get("non_blocking", False)
        codes = self.codes.to(device, non_blocking=is_async, copy=True)
        return self.around(codes, self.form, dtype, None, self.history.moved(device, dtype))

    def _rows(self, name: str, args: Any) -> Tensor | None:
        if name == "index_select":
            rows = args[1] if args[0] == 0 else None
        else:
            rows = args[0] if name == "embedding" else args[0][0] if len(args[0]) == 1 else None
        is_table = self.is_whole and self.ndim == 2 and not self.form.transposed
        if not is_table or rows is None or rows.dtype not in (torch.int64, torch.int32):
            return None
        flat = rows.flatten().to(self.device)
        flat = flat.where(flat >= 0, flat + len(self)) if name == "index" else flat
        shape = flat.shape if name == "index_select" else rows.shape
        return self.decoded(flat).view(*shape, self.form.inputs)

    def _trains(self) -> bool:
        return self._is_of_one_that_trains or (
            self.requires_grad and self.is_leaf and self.grad is not None
        )

    def _written(self, before: Tensor, after: Tensor) -> tuple[Tensor, History]:
        codes, history = self.history.written(self.codes, self.form, before, after, self._trains())
        if not coding.is_finite(codes, self.form):
            raise ValueError(_NOT_FINITE)
        return codes, history

    def _store(self, codes: Tensor, history: History) -> None:
        """Its views see both."""
        if len(codes) == len(self.codes):
            self.codes.copy_(codes)
        else:  # They have other bits.
            self.codes.set_(codes.to(self.codes.device, copy=True))  # type: ignore[call-overload]
        vars(self.history).update(vars(history))

    @property
    def data(self) -> Tensor:
        alias = _data.__get__(self)
        alias._is_of_one_that_trains = self._trains()
        return alias  # type: ignore[no-any-return]

    @data.setter
    def data(self, new: Tensor) -> None:
        if not (type(new) is CodedWeight and new.is_whole):
            if new.ndim != self.ndim or new.dtype not in (*DTYPES, torch.float64):
                raise ValueError(
                    f"a weight in 8 bits cannot become {new.dtype} of shape {tuple(new.shape)}; "
                    "call attn8.remove first"
                )
            new = self._with_values(decoded(new).detach())
        _data.__set__(self, new)
        vars(self).update({x: getattr(new, x) for x in ("codes", "form", "history", "description")})

    def _with_values(self, floats: Tensor) -> Any:
        """They may well have been computed from its own."""
        if (
            self.is_whole
            and (floats.shape, floats.device) == (self.shape, self.device)
            and not self.is_meta
        ):
            after = floats.clone(memory_format=torch.contiguous_format)
            codes, history = self._written(self.decoded().to(floats.dtype), after)
            own = history.moved(floats.device, floats.dtype)
            return self.around(
                codes.clone() if codes is self.codes else codes, self.form, floats.dtype, None, own
            )
        if (new := self.of(floats, self.form.resized(floats))) is None:
            raise ValueError(_NOT_FINITE)
        return new

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False  # A write would not reach the codes.
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a weight in 8 bits has no floats to share; pass weight.clone()")

    def data_ptr(self) -> int:
        """It tells weights apart, but is no valid address: there are no floats to read."""
        return 0 if self.is_meta else self.codes.data_ptr() | 1 << 62

    def share_memory_(self) -> "CodedWeight":
        self.codes.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()  # type: ignore[no-any-return]

    def pin_memory(self, *args: Any) -> Any:
        return self.around(
            self.codes.pin_memory(*args),
            self.form,
            self.dtype,
            _view_of(self),
            self.history.moved(self.device, self.dtype),
        )

    def is_pinned(self, *args: Any) -> bool:
        return self.codes.is_pinned(*args)

    def record_stream(self, stream: Any) -> None:
        self.codes.record_stream(stream)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"CodedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes"], (tuple(self.form), self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: Any, about: Any, shape: Any, strides: Any) -> Any:
        form, dtype, offset = about
        view = None if shape is None else (shape, strides, offset)
        return CodedWeight.around(inner["codes"], Form(*form), dtype, view)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {"form": self.form._asdict(), "dtype": self.dtype, "view": _view_of(self)}
        state |= {"is_parameter": isinstance(self, nn.Parameter), "trains": self.requires_grad}
        floats = () if self.history.floats is None else (self.history.floats,)
        return reduced("weight", state, self.codes, *floats)

    def __deepcopy__(self, memo: Any) -> Any:
        load, (state, codes, *_) = self.__reduce_ex__(None)
        own = load(state, copy.deepcopy(codes, memo))
        own.history = memo.setdefault(id(self.history), copy.copy(self.history))
        return own


def _rebuild(state: dict[str, Any], codes: Tensor, floats: Tensor | None = None) -> Any:
    given = Form(**state["form"]), state["dtype"], state["view"], History(floats)
    weight = CodedWeight.around(codes, *given)
    weight = nn.Parameter(weight, state["trains"]) if state["is_parameter"] else weight
    if state["version"] == 1:
        vars(weight)["_older_codes"] = vars(weight).pop("codes")
    return weight


def decoded(x: Any) -> Any:
    return x.decoded() if type(x) is CodedWeight else x


def _view_of(x: Tensor) -> tuple[Any, Any, Any]:
    return tuple(x.shape), x.stride(), x.storage_offset()


def _flat(items: list[Any]) -> list[Any]:
    return [y for x in items for y in (x if isinstance(x, list | tuple) else (x,))]


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, written = operator_name(func), _flat(written_arguments(func, args, kwargs))
    if torch.Tag.inplace_view in func.tags or name in ("resize_", "set_"):
        raise RuntimeError(f"a weight in 8 bits takes no {name}; call attn8.remove first")
    if name == "copy_" and type(args[1]) is CodedWeight and args[0].form == args[1].form:  # noqa: SIM102
        if args[0].is_whole and args[1].is_whole:
            args[0]._store(args[1].codes, args[1].history.moved(args[0].device, args[0].dtype))
            return args[0]
    targets = {id(x): x for x in written if type(x) is CodedWeight}
    before = {
        key: x.around(x.codes, x.form, x.dtype, None, x.history).decoded()
        for key, x in targets.items()
    }
    after = {key: x.clone() for key, x in before.items()}
    views = {key: after[key].as_strided(*_view_of(x)) for key, x in targets.items()}

    def plain(x: Any) -> Any:
        return views[id(x)] if id(x) in views else decoded(x)

    out = func(*tree_map(plain, args), **tree_map(plain, kwargs))
    for key, x in targets.items():
        if not x.is_meta:
            x._store(*x._written(before[key], after[key]))
    owners = {id(view): targets[key] for key, view in views.items()}
    return tree_map(lambda x: owners.get(id(x), x), out)


def _decode(codes: Tensor, form: list[Any], dtype: int, rows: Tensor | None) -> Tensor:
    codes = format_1.current(codes, Form(*form))  # An exported program may be older.
    if rows is None:
        return coding.decode_whole(codes, Form(*form), NUMBERED_DTYPES[dtype])
    return coding.decode(codes, Form(*form), NUMBERED_DTYPES[dtype], rows)


def _fake_decode(codes: Tensor, form: list[Any], dtype: int, rows: Tensor | None) -> Tensor:
    shape = Form(*form).shape if rows is None else (rows.shape[0], Form(*form).inputs)
    return codes.new_empty(shape, dtype=NUMBERED_DTYPES[dtype])


refuse_as_data(CodedWeight, _NO_DATA)
BUILDERS["weight"] = _rebuild
_library.impl("decode", _decode, "CompositeExplicitAutograd")
torch.library.register_fake("attn8::decode", _fake_decode, lib=_library)
