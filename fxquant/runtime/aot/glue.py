"""The code behind the C header: it starts TVM's virtual machine on the library that it is itself a part of.

It uses only TVM's C interface, which is stable and compiles in a fraction of the time of the C++ one.
"""

import math
from collections.abc import Sequence
from string import Template

from fxquant.runtime.aot.header import CTensor, braced

_TYPE_CODES = {"f": "kDLFloat", "i": "kDLInt", "u": "kDLUInt", "b": "kDLBool"}
_GLUE = Template("""\
#include "$prefix.h"
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {
struct Spec { const char *name; DLDataType dtype; int rank; std::vector<int64_t> shape; size_t bytes; };
thread_local std::string last_error;

void check(int status) {
  if (status == 0) return;
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) throw std::runtime_error("TVM failed without a message");
  std::string message(TVMFFIErrorGetCellPtr(error)->message.data, TVMFFIErrorGetCellPtr(error)->message.size);
  TVMFFIObjectDecRef(error);
  throw std::runtime_error(message);
}
TVMFFIAny any(int32_t type, int64_t value) { TVMFFIAny a{}; a.type_index = type; a.v_int64 = value; return a; }
TVMFFIAny number(int64_t value) { return any(kTVMFFIInt, value); }
TVMFFIAny text(const char *value) { return any(kTVMFFIRawStr, reinterpret_cast<intptr_t>(value)); }

// Owns the objects that its calls return, and releases them in reverse order.
struct Scope {
  std::vector<TVMFFIObjectHandle> owned;
  ~Scope() { for (size_t i = owned.size(); i--;) TVMFFIObjectDecRef(owned[i]); }
  TVMFFIAny keep(TVMFFIObjectHandle object) {
    owned.push_back(object);
    return any(TVMFFIObjectGetTypeIndex(object), reinterpret_cast<intptr_t>(object));
  }
  TVMFFIAny call(TVMFFIAny function, std::vector<TVMFFIAny> arguments) {
    if (function.type_index != kTVMFFIFunction) throw std::runtime_error("TVM's libraries are not this model's own");
    TVMFFIAny result{};
    check(TVMFFIFunctionCall(function.v_obj, arguments.data(), arguments.size(), &result));
    return result.type_index >= kTVMFFIStaticObjectBegin ? keep(result.v_obj) : result;
  }
  TVMFFIAny global(const char *name) {
    TVMFFIByteArray bytes{name, std::strlen(name)};
    TVMFFIObjectHandle function = nullptr;
    check(TVMFFIFunctionGetGlobal(&bytes, &function));
    return function ? keep(function) : TVMFFIAny{};
  }
  TVMFFIAny member(TVMFFIAny module, const char *name) {
    return call(global("ffi.ModuleGetFunction"), {module, text(name), any(kTVMFFIBool, 1)});
  }
};
struct alignas(64) Block { char bytes[64]; };
}  // namespace

struct ${prefix}_model {
  std::vector<Spec> inputs{$inputs}, outputs{$outputs};
  std::vector<std::vector<Block>> buffers{inputs.size()};
  std::vector<DLManagedTensor> views{inputs.size()};
  Scope scope;
  std::vector<TVMFFIAny> arguments;
  TVMFFIAny main, item;
};

${prefix}_model *${prefix}_create(void) try {
  auto model = std::make_unique<${prefix}_model>();
  Scope &s = model->scope;
  Dl_info self;
  if (!dladdr(reinterpret_cast<void *>(&check), &self)) throw std::runtime_error("the library cannot find itself");
  TVMFFIAny library = s.call(s.global("ffi.ModuleLoadFromFile"), {text(self.dli_fname)});
  TVMFFIAny machine = s.call(s.member(library, "vm_load_executable"), {});
  const int pooled_allocator = 2;
  s.call(s.member(machine, "vm_initialization"), {number(kDLCPU), number(0), number(pooled_allocator)});
  model->main = s.member(machine, "main");
  model->item = s.global("ffi.ArrayGetItem");
  for (size_t i = 0; i < model->inputs.size(); ++i) {
    Spec &spec = model->inputs[i];
    model->buffers[i].resize(spec.bytes / sizeof(Block) + 1);
    model->views[i].dl_tensor = {model->buffers[i].data(), {kDLCPU, 0}, spec.rank, spec.dtype, spec.shape.data()};
    TVMFFIObjectHandle tensor;
    check(TVMFFITensorFromDLPack(&model->views[i], 0, 0, &tensor));
    model->arguments.push_back(s.keep(tensor));
  }
  return model.release();
} catch (const std::exception &error) { last_error = error.what(); return nullptr; }

int ${prefix}_run(${prefix}_model *model, const ${prefix}_inputs *inputs, const ${prefix}_outputs *outputs) try {
  if (!model || !inputs || !outputs) throw std::runtime_error("the model, inputs or outputs argument is NULL");
  std::vector<const void *> from{$sources};
  std::vector<void *> to{$targets};
  for (size_t i = 0; i < to.size(); ++i)
    if (!to[i]) throw std::runtime_error(std::string(model->outputs[i].name) + " is NULL");
  for (size_t i = 0; i < from.size(); ++i) {
    if (!from[i]) throw std::runtime_error(std::string(model->inputs[i].name) + " is NULL");
    std::memcpy(model->buffers[i].data(), from[i], model->inputs[i].bytes);
  }
  Scope s;
  TVMFFIAny result = s.call(model->main, model->arguments);
  for (size_t i = 0; i < to.size(); ++i) {
    TVMFFIAny output = result.type_index == kTVMFFITensor ? result : s.call(model->item, {result, number(i)});
    const DLTensor *tensor = TVMFFITensorGetDLTensorPtr(output.v_obj);
    std::memcpy(to[i], static_cast<const char *>(tensor->data) + tensor->byte_offset, model->outputs[i].bytes);
  }
  return 0;
} catch (const std::exception &error) { last_error = error.what(); return 1; }

void ${prefix}_destroy(${prefix}_model *model) { delete model; }
const char *${prefix}_last_error(void) { return last_error.c_str(); }
""")


def glue_source(prefix: str, inputs: Sequence[CTensor], outputs: Sequence[CTensor]) -> str:
    """Return the C++ text that defines the functions of ``<prefix>.h``."""
    return _GLUE.substitute(
        prefix=prefix,
        inputs=", ".join(map(_spec, inputs)),
        outputs=", ".join(map(_spec, outputs)),
        sources=", ".join(f"inputs->{tensor.field}" for tensor in inputs),
        targets=", ".join(f"outputs->{tensor.field}" for tensor in outputs),
    )


def _spec(tensor: CTensor) -> str:
    width = tensor.dtype.itemsize
    dtype = f"{{{_TYPE_CODES[tensor.dtype.kind]}, {8 * width}, 1}}"
    return f'{{"{tensor.field}", {dtype}, {len(tensor.shape)}, {braced(tensor)}, {math.prod(tensor.shape) * width}}}'
