// The Python face of the back ends. It reads tensors through Python, so it needs no libtorch.
#include <pybind11/pybind11.h>

#include "core/backend.h"

namespace py = pybind11;

namespace fastdet {

namespace baseline {
extern const Backend backend;
}
namespace avx2 {
extern const Backend backend;
}
namespace avx512 {
extern const Backend backend;
}
namespace cuda {
extern const Backend backend;
const char* load_error(int device);
std::pair<int, int> versions();
}  // namespace cuda

namespace {

// Attribute names and dtypes, looked up once: on small inputs these calls are most of the time.
struct Torch {
  py::object data_ptr = intern("data_ptr"), shape = intern("shape"), stride = intern("stride"), dtype = intern("dtype"),
             storage_offset = intern("storage_offset");
  py::dict dtypes;

  Torch() {
    const py::module_ torch = py::module_::import("torch");
    const std::pair<const char*, DType> known[] = {{"float32", DType::Float32},   {"float16", DType::Float16},
                                                   {"bfloat16", DType::BFloat16}, {"float64", DType::Float64},
                                                   {"int64", DType::Int64},       {"int32", DType::Int32},
                                                   {"int16", DType::Int16},       {"int8", DType::Int8},
                                                   {"uint8", DType::UInt8},       {"bool", DType::UInt8}};
    for (const auto& [name, code] : known) dtypes[torch.attr(name)] = int(code);
  }

  static py::object intern(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }
};

const Torch* torch;  // never freed: it must not outlive the interpreter in a destructor

py::object call(py::handle object, py::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void* address_of(py::handle tensor) { return PyLong_AsVoidPtr(call(tensor, torch->data_ptr).ptr()); }

Tensor view_of(py::handle tensor) {
  Tensor view{nullptr, DType::Float32, {1, 1, 1}, {0, 0, 0}};
  if (tensor.is_none()) return view;
  const py::tuple sizes = tensor.attr(torch->shape), strides = call(tensor, torch->stride);
  if (sizes.size() > 3) throw std::invalid_argument("the kernels take at most three dimensions");
  for (size_t i = 0, missing = 3 - sizes.size(); i < sizes.size(); ++i) {
    view.size[missing + i] = sizes[i].cast<int64_t>(), view.stride[missing + i] = strides[i].cast<int64_t>();
  }
  view.dtype = DType(torch->dtypes[tensor.attr(torch->dtype)].cast<int>());
  view.data = address_of(tensor);
  const int64_t offset = call(tensor, torch->storage_offset).cast<int64_t>() * bytes_of(view.dtype);
  if (intptr_t(view.data) == offset && view.size[0] && view.size[1] && view.size[2]) {
    throw std::invalid_argument("a tensor's storage has been freed");
  }
  return view;
}

// Turns the next Python argument into whichever field it initialises.
struct Argument {
  py::handle value;

  operator Tensor() const { return view_of(value); }
  operator Deferred() const { return {value.ptr()}; }

  operator Bytes() const {
    if (value.is_none()) return {};
    const auto bytes = value.cast<std::string_view>();
    return {reinterpret_cast<const uint8_t*>(bytes.data()), int64_t(bytes.size())};
  }

  operator Levels() const {
    Levels levels{};
    for (const py::handle size : value) {
      if (levels.count == Levels::kMost) throw std::invalid_argument("too many levels");
      levels.start[levels.count + 1] = levels.start[levels.count] + size.cast<int32_t>();
      ++levels.count;
    }
    return levels;
  }

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>> operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(address_of(value));
    } else if constexpr (std::is_enum_v<T>) {
      return T(value.cast<int>());
    } else {
      return value.cast<T>();
    }
  }
};

// Keeps the tensors that a kernel asks for alive until it returns.
struct Owner {
  py::handle allocator;
  py::list tensors;

  template <class... Arguments> void* keep(py::handle make, Arguments... arguments) {
    const py::gil_scoped_acquire gil;
    const py::object tensor = make(arguments...);
    tensors.append(tensor);
    return address_of(tensor);
  }

  static void* allocate(void* self, int64_t bytes) {
    return static_cast<Owner*>(self)->keep(static_cast<Owner*>(self)->allocator, bytes);
  }
  static const void* evaluate(void* self, void* function) {
    return static_cast<Owner*>(self)->keep(static_cast<PyObject*>(function));
  }
};

// Binds `backend.name(device, stream, threads, allocate, *fields)`: the fields of Op in order, with
// nested structs flattened and a tensor for each pointer.
template <class Op, size_t... I>
void bind(py::class_<Backend>& type, const char* name, Kernel<Op> Backend::*kernel, std::index_sequence<I...>) {
  type.def(name, [kernel](const Backend& backend, int device, uintptr_t stream, int threads, py::handle allocate,
                          const py::args& fields) {
    if (!(backend.*kernel)) throw py::type_error("only the CPU has this kernel");
    if (fields.size() != sizeof...(I)) throw py::type_error("wrong number of kernel arguments");
    const Op op{Argument{fields[I]}...};
    Owner owner{allocate, py::list()};
    const py::gil_scoped_release no_gil;
    (backend.*kernel)({device, reinterpret_cast<void*>(stream), threads, Owner::allocate, Owner::evaluate, &owner}, op);
  });
}

// Those that this processor can run, fastest first.
py::list cpu_backends() {
  py::list found;
#ifdef FASTDET_X86
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512cd")) {
    found.append(avx512::backend);
  }
  if (has_avx2) found.append(avx2::backend);
#endif
  found.append(baseline::backend);
  return found;
}

}  // namespace
}  // namespace fastdet

PYBIND11_MODULE(_C, module) {
  using namespace fastdet;
  torch = new Torch;

  py::class_<Backend> type(module, "Backend");
  type.def_readonly("name", &Backend::name);
  type.def_static(
      "at", [](uintptr_t address) { return *reinterpret_cast<const Backend*>(address); },
      "The back end that another library holds at this address, such as the emulator.");
#define FASTDET_BIND(kernel, Op, fields) bind(type, #kernel, &Backend::kernel, std::make_index_sequence<fields>());
  FASTDET_FOR_EACH_KERNEL(FASTDET_BIND)
  FASTDET_FOR_EACH_CPU_KERNEL(FASTDET_BIND)

  module.attr("cpu_backends") = cpu_backends();
#ifdef FASTDET_CUDA
  module.attr("cuda_backend") = cuda::backend;
  module.def("cuda_load_error", cuda::load_error, py::call_guard<py::gil_scoped_release>(),
             "The name of the error that loading a kernel on this GPU gives, or None.");
  module.def("cuda_versions", cuda::versions, "Those of the linked runtime and of the driver, as 13000 for 13.0.");
#else
  module.attr("cuda_backend") = py::none();
#endif
  module.attr("built_for") = FASTDET_BUILT_FOR;
  module.attr("source_hash") = FASTDET_SOURCE_HASH;
}
