"""The TIR function behind one `call_tir`: it works out sizes, checks them, and launches a group's kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any

import tvm
from tvm import s_tir, tirx

from opsetc.dtypes import item_size
from opsetc.graph import Dim, TensorType, Value, dims
from opsetc.graph.dims import Atom
from opsetc.lowering.launcher import smallest_share
from opsetc.lowering.memory import ALIGNMENT, aligned
from opsetc.relax.codegen import CLAIM_FUNCTION, kernel_name, with_kernels
from opsetc.relax.formulas import FUNCTIONS, atoms_in
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, lift, maximum, minimum
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.relay_ops.kernel.tensor import Int, Storage

LARGEST = 2**63 - 1
PIECES_A_THREAD = 8  # as in our own pool
_HOST = (1, 0)  # DLPack's type and number of the device


@dataclass(frozen=True, eq=False)
class Parameter:
    """A tensor that the function takes."""

    buffer: Any
    type: TensorType
    is_output: bool
    offset: int = 0  # in bytes, if it is only a part of the buffer

    @property
    def pointer(self) -> Any:
        return _offset(self.buffer.data, lift(self.offset)) if self.offset else self.buffer.data

    @property
    def nbytes(self) -> Dim:
        return dims.product(self.type.shape) * item_size(self.type.dtype)


class Launcher(Code):
    """Code that becomes a function of (*inputs, *integers, *outputs), and runs on the host."""

    def __init__(self, target: Any, sizes: Mapping[Dim, Any], tensor_of: Callable[[Value], Any]) -> None:
        """It takes the dims in `sizes` as integers, and reads other symbols from the tensors of their sources."""
        super().__init__()
        self.outputs: list[Parameter] = []
        self._target, self._sizes, self._tensor_of = target, sizes, tensor_of
        self._inputs: dict[Any, Parameter] = {}  # by Relax's tensors
        self._integers: dict[Dim, Expr] = {}
        self._computed: dict[Dim, Expr] = {}
        self._read: dict[Parameter, Tensor] = {}
        self._launched: list[Kernel] = []

    # The signature

    def input(self, tensor: Any, type: TensorType) -> Parameter:
        """`tensor` holds the elements of `type`, but may have another shape."""
        if tensor not in self._inputs:
            shape = [None] * tensor.ty.ndim if tensor.ty.shape is None else tensor.ty.shape.values
            extents = [x if isinstance(x, tirx.IntImm) else tirx.Var("n", "int64") for x in shape]
            self._inputs[tensor] = Parameter(_buffer(extents, str(tensor.ty.dtype), "input"), type, False)
        return self._inputs[tensor]

    def output(self, type: TensorType) -> Parameter:
        extents = [tirx.IntImm("int64", x) if isinstance(x, int) else tirx.Var("n", "int64") for x in type.shape]
        self.outputs.append(Parameter(_buffer(extents, type.dtype, "output"), type, True))
        self.check_size(type.shape)
        return self.outputs[-1]

    def parts_of_one_output(self, types: Sequence[TensorType]) -> list[Parameter]:
        """Static tensors that only this function's kernels read, and for which one allocation will do."""
        sizes = (aligned(int(Parameter(None, type, True).nbytes)) for type in types)
        *offsets, size = accumulate(sizes, initial=0)
        whole = self.output(TensorType([size], "uint8")).buffer if types else None
        return [Parameter(whole, type, True, offset) for type, offset in zip(types, offsets)]

    @property
    def arguments(self) -> list[Any]:
        return [*self._inputs, *(self._sizes[dim] for dim in self._integers)]

    def function(self) -> Any:
        body = self._with_locals([*self._blocks[0], tirx.Evaluate(0)])
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
        inputs, outputs = ([x.buffer for x in tensors] for tensors in (self._inputs.values(), self.outputs))
        function = tirx.PrimFunc([*inputs, *(x.tir for x in self._integers.values()), *outputs], root)
        return with_kernels(function, self._launched, self._target)

    def _finish_kernel(self, tasks: Dim) -> None:
        """All statements stay in one function."""

    def _with_locals(self, statements: Sequence[Any]) -> Any:
        return tirx.stmt_seq(*(tirx.AllocBuffer(x.buffer) for x in self._locals), *statements)

    # Sizes and checks

    def dim(self, dim: Dim) -> Expr:
        """Its arithmetic saturates, so a hostile size fails a check and cannot wrap round."""
        assert len(self._blocks) == 1, "later statements would use what only one branch works out"
        if dim in self._sizes:
            return self._integers.setdefault(dim, Expr.variable("int64", name="size"))
        if isinstance(dim, int):
            return lift(min(max(dim, -LARGEST - 1), LARGEST))
        if dim not in self._computed:
            for atom in atoms_in([dim], self._has):
                if not self._has(atom):
                    self._computed[atom.dim] = self.let(self._atom(atom))
            products = (
                reduce(
                    _product, [self.dim(x.dim) for x in monomial] + [self.dim(factor)] * (factor != 1 or not monomial)
                )
                for monomial, factor in dims.terms(dim)
            )
            if dim not in self._computed:
                self._computed[dim] = self.let(reduce(_sum, products))
        return self._computed[dim]

    def _has(self, atom: Atom) -> bool:
        return atom.dim in self._sizes or atom.dim in self._computed

    def _atom(self, atom: Atom) -> Expr:
        if not atom.source:
            return FUNCTIONS[atom.kind][1](*map(self.dim, atom.arguments))
        value, is_element, position = atom.source
        assert is_element, f"Relax has no variable for the size {atom.dim}"
        element = self._elements(self.input(self._tensor_of(value), value.type))[position]
        if value.dtype == "uint64":  # TVM's simplifier takes a cast to keep the sign
            element = _opaque("llvm.umin", element, const(LARGEST, "uint64")).bitcast("int64")
        return element.astype("int64")

    def check(self, condition: Expr, message: str) -> None:
        kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(message)
        self._emit(tirx.AssertStmt(condition.tir, kind, [text]), condition)  # not the order that its signature gives

    def check_size(self, shape: Sequence[Dim]) -> None:
        """Relax's own arithmetic on sizes wraps round."""
        if not dims.is_static(*shape):
            count = reduce(_product, (maximum(self.dim(dim), 1) for dim in shape))
            self.check(count <= dims.MAX_SIZE, "an output would be too large")

    def write_integers(self, output: Parameter, elements: Sequence[Expr]) -> None:
        cells = self._cells(output)
        for i, element in enumerate(elements):
            cells[i] = element.astype(output.type.dtype).astype(cells.dtype)
        if elements:
            self._copy_out(output, _start_of(cells), lift(output.nbytes))

    def _cells(self, tensor: Parameter) -> Tensor:
        """Room on the stack for a small tensor of integers."""
        dtype = "uint8" if tensor.type.dtype == "bool" else tensor.type.dtype
        return self.local([max(int(dims.product(tensor.type.shape)), 1)], dtype)

    def _elements(self, tensor: Parameter) -> Tensor:
        if tensor not in self._read:
            self._read[tensor] = self._cells(tensor)
            self._copy_in(tensor, _start_of(self._read[tensor]), lift(tensor.nbytes))
        return self._read[tensor]

    # Memory

    def _copy_in(self, tensor: Parameter, address: Any, size: Expr) -> None:
        """All of a tensor, to the host."""
        self._perform(tirx.call_extern("handle", "memcpy", address, tensor.buffer.data, size.tir), size)

    def _copy_out(self, tensor: Parameter, address: Any, size: Expr) -> None:
        self._perform(tirx.call_extern("handle", "memcpy", tensor.buffer.data, address, size.tir), size)

    def _allocate(self, size: Int) -> Any:
        """Memory on the host, from the calling thread's own pool."""
        pointer, count = tirx.Var("workspace", "handle"), lift(size).astype("uint64")
        call = tirx.call_extern("handle", "TVMBackendAllocWorkspace", *_HOST, count.tir, 1, 8)
        self._emit(tirx.Bind(pointer, call), count)
        return pointer

    def _free(self, pointer: Any) -> None:
        self._perform(tirx.call_extern("int32", "TVMBackendFreeWorkspace", *_HOST, pointer))

    def _view(self, pointer: Any, dtype: str) -> Tensor:
        view = self._tensor(Storage("view", dtype), [0])
        typed = tirx.Var("pointer", view.storage.buffer.data.ty)
        self._blocks[-1] += [
            tirx.Bind(typed, tirx.reinterpret(typed.ty, pointer)),
            tirx.DeclBuffer(view.storage.buffer, data=typed),
        ]
        return view

    def _perform(self, call: Any, *operands: Expr) -> None:
        self._emit(tirx.Evaluate(call), *operands, lift(0))

    # Kernels

    def run(self, kernels: Sequence[Kernel], tensors: Mapping[Storage, Parameter], where: str) -> None:
        """`where` starts the message of a failure."""
        self._run_on_cpu(kernels, {x: tensor.pointer for x, tensor in tensors.items()}, where)

    def _run_on_cpu(
        self, kernels: Sequence[Kernel], pointers: Mapping[Storage, Any], where: str, held: Sequence[Any] = ()
    ) -> None:
        """A failure first frees the memory that is `held`."""
        for kernel in kernels:
            status = self.variable(0, "int32")
            self._launch_on_cpu(kernel, pointers, _start_of(status.cell))
            if kernel.messages:
                with self.when(status != 0):
                    for pointer in held:
                        self._free(pointer)
                    for number, message in enumerate(kernel.messages, 1):
                        self.check(status != number, f"{where}: {message}")

    def _launch_on_cpu(self, kernel: Kernel, pointers: Mapping[Storage, Any], status: Any) -> None:
        self._launched.append(kernel)
        starts: dict[Storage, Expr] = {}
        scratch: Dim = 0
        for storage in (x for x in kernel.storages if x.kind == "scratch"):
            starts[storage] = self.dim(scratch)
            scratch += dims.round_up(storage.size * item_size(storage.dtype), ALIGNMENT)
        self.check_size([scratch])
        atoms, tasks, share = [self.dim(x.dim) for x in kernel.atoms], self.dim(kernel.tasks), smallest_share(kernel)
        is_shared = not dims.certain(kernel.tasks < 2 * share)
        threads = self.let(maximum(minimum(self._threads, tasks // share), 1)) if is_shared else lift(1)
        # Each thread's part of the workspace is a cache line for its next task, and then its scratch memory.
        stride = self.dim(scratch + ALIGNMENT)
        workspace = self._allocate(threads * stride) if is_shared or starts else None

        def call(thread: Int, first: Int, end: Int) -> None:
            offsets = {x: stride * thread + ALIGNMENT + start for x, start in starts.items()}
            addresses = [_offset(workspace, offsets[x]) if x in starts else pointers[x] for x in kernel.storages]
            bounds = lift(first), lift(end)
            arguments = [*addresses, *(x.tir for x in atoms), status, *(x.tir for x in bounds)]
            self._perform(tirx.call_extern("int32", kernel_name(kernel), *arguments), *bounds)

        with self.when((threads == 1) & (tasks > 0)):
            call(0, 0, tasks)
        if is_shared:
            with self.when(threads > 1):
                self._share_out(call, tasks, share, threads, workspace, stride)
        if workspace is not None:
            self._free(workspace)

    def _share_out(
        self,
        call: Callable[[Int, Int, Int], None],
        tasks: Expr,
        share: int,
        threads: Expr,
        workspace: Any,
        stride: Expr,
    ) -> None:
        """Each thread claims its own range of tasks piece by piece, then helps with the ranges of the others."""
        piece = self.let(maximum(tasks / (threads * PIECES_A_THREAD), share))
        counters = self._view(workspace, "int64")
        for thread in self.loop(threads):
            counters.store(stride // 8 * thread, tasks * thread / threads)
        for thread in self._on_threads(threads):
            for turn in self.loop(threads):
                owner = self.let((thread + turn) % threads)
                end = self.let(tasks * (owner + 1) / threads)
                claim = tirx.call_extern("int64", CLAIM_FUNCTION, _offset(workspace, stride * owner), piece.tir)
                first = self.variable(Expr(claim, "int64", 1, [piece]))
                with self.repeat_while(first < end):
                    call(thread, first, minimum(first + piece, end))
                    first.set(Expr(claim, "int64", 1, [piece]))

    def _on_threads(self, count: Expr) -> Iterator[Expr]:
        """A loop that TVM's thread pool runs, and in which each thread has its own variables."""
        thread, outer, self._locals = Expr.variable("int64", name="thread"), self._locals, []
        with self._block() as statements:
            yield thread
        body, self._locals = self._with_locals(statements), outer
        self._emit(tirx.For(thread.tir, tirx.IntImm("int64", 0), count.tir, tirx.ForKind.PARALLEL, body), count)

    @cached_property
    def _threads(self) -> Expr:
        count = tvm.ir.Call(
            tvm.ir.Op.get("tirx.tvm_call_packed"), [tvm.ir.StringImm("runtime.NumThreads")], ret_ty="int32"
        )
        return self.let(Expr(count, "int32", 1, [lift(0)]).astype("int64"))


class GpuLauncher(Launcher):
    """Its tensors are on the GPU, and visit the host for the kernels that run there."""

    def _copy_in(self, tensor: Parameter, address: Any, size: Expr) -> None:
        self._perform(tirx.call_packed("runtime.TVMTensorCopyToBytes", tensor.buffer, address, size.tir), size)

    def _copy_out(self, tensor: Parameter, address: Any, size: Expr) -> None:
        self._perform(tirx.call_packed("runtime.TVMTensorCopyFromBytes", tensor.buffer, address, size.tir), size)

    def run(self, kernels: Sequence[Kernel], tensors: Mapping[Storage, Parameter], where: str) -> None:
        if all(kernel.threads for kernel in kernels):
            for kernel in kernels:
                self._launch_on_gpu(kernel, tensors, where)
            return
        sizes = {x: self.dim(x.nbytes) for x in tensors.values()}
        copies = {x: self._allocate(size) for x, size in sizes.items()}
        for tensor in (x for x in copies if not x.is_output):
            self._copy_in(tensor, copies[tensor], sizes[tensor])
        self._run_on_cpu(kernels, {x: copies[tensor] for x, tensor in tensors.items()}, where, [*copies.values()])
        for tensor in dict.fromkeys(tensor for x, tensor in tensors.items() if tensor.is_output and x.value):
            self._copy_out(tensor, copies[tensor], sizes[tensor])
        for pointer in reversed(copies.values()):
            self._free(pointer)

    def _launch_on_gpu(self, kernel: Kernel, tensors: Mapping[Storage, Parameter], where: str) -> None:
        self._launched.append(kernel)
        flags = self.output(TensorType([len(kernel.messages)], "uint8")) if kernel.messages else None
        if flags:
            self.write_integers(flags, [lift(0)] * len(kernel.messages))
        pointers = [(flags if flags and x.kind == "flags" else tensors[x]).buffer.data for x in kernel.storages]
        offsets = [lift(0)] * (len(kernel.function.params) - len(pointers) - len(kernel.atoms))  # OpenCL's
        atoms, blocks = [self.dim(x.dim) for x in kernel.atoms], self.dim(kernel.tasks)
        with self.when(blocks > 0):
            numbers = [x.tir for x in (*offsets, *atoms, blocks)]
            self._perform(tirx.call_packed(kernel_name(kernel), *pointers, *numbers, kernel.threads))
        if flags:
            raised = self._elements(flags)
            for i, message in enumerate(kernel.messages):
                self.check(raised[i] == 0, f"{where}: {message}")


def _buffer(extents: Sequence[Any], dtype: str, name: str) -> Any:
    return tirx.decl_buffer(extents, dtype, name, layout=None)


def _start_of(cells: Tensor) -> Any:
    """Given the address of an element, TVM would cut the array down to the elements that it sees used."""
    return cells.storage.buffer.data


def _offset(pointer: Any, count: Expr) -> Any:
    return tirx.handle_add_byte_offset(pointer, count.tir)


def _opaque(name: str, *operands: Expr) -> Expr:
    dtype = operands[0].dtype
    return Expr(tirx.call_llvm_pure_intrin(dtype, name, *(x.tir for x in operands)), dtype, 1, operands)


def _sum(a: Expr, b: Expr) -> Expr:
    return _opaque("llvm.sadd.sat", a, b)


def _product(a: Expr, b: Expr) -> Expr:
    return _opaque("llvm.smul.fix.sat", a, b, const(0, "int32"))
