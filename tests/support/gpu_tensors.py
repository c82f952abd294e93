"""Tensors in the stand-in driver's memory, which speak DLPack as those of other libraries do."""

import ctypes

import numpy as np

LEGACY_STREAM = ctypes.c_void_p(1)


class OnGpu:
    """NumPy writes the capsule, and this points it at the stand-in's memory. The upload is left waiting in a stream."""

    def __init__(self, cuda, array, device=(2, 0), stream=LEGACY_STREAM):
        self.stream, self.asked_for = stream, []
        self.cuda, self.array, self.device, self.address = cuda, array, device, ctypes.c_void_p()
        self.size = ctypes.c_size_t(array.nbytes)
        if array.size:
            assert not cuda.cuMemAlloc_v2(ctypes.byref(self.address), self.size)
            assert not cuda.cuMemcpyHtoDAsync_v2(self.address, array.tobytes(), self.size, stream)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream, max_version=None):
        self.asked_for.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        name, header = (b"dltensor_versioned", 32) if max_version else (b"dltensor", 0)
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name) + header
        if self.array.size:
            ctypes.c_uint64.from_address(tensor).value = self.address.value - 64
            ctypes.c_uint64.from_address(tensor + 40).value = 64  # byte_offset
        else:
            ctypes.c_uint64.from_address(tensor).value = 0
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.device
        return capsule

    def download(self, stream=None):
        array = np.empty(self.array.shape, self.array.dtype)
        if array.size:
            assert not self.cuda.cuMemcpyDtoHAsync_v2(
                ctypes.c_void_p(array.ctypes.data), self.address, self.size, stream
            )
            assert not self.cuda.cuStreamSynchronize(stream)
        return array

    def free(self):
        assert not self.cuda.cuStreamSynchronize(self.stream)
        assert not (self.array.size and self.cuda.cuMemFree_v2(self.address))


class FromBeforeVersions(OnGpu):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


class TakingNoStream(OnGpu):
    """As TensorFlow's tensors, which are complete when it hands them over."""

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream is not None:
            raise RuntimeError("a stream is not supported")
        assert not self.cuda.cuStreamSynchronize(self.stream)
        return super().__dlpack__(stream=LEGACY_STREAM.value)
