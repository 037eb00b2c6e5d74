// The module ggtool._native. Ops hold bare addresses: backends/cpu keeps their arrays alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "codecs/codec_bindings.h"
#include "executor.h"

namespace nb = nanobind;

namespace gg {
namespace {

using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;

// An op's fields, by name. Each converts to whatever the struct member it initialises needs.
class Fields {
 public:
  explicit Fields(nb::handle dict) : dict_(nb::borrow<nb::dict>(dict)) {}

  struct Field {
    nb::object value;

    template <class T>
    requires std::is_arithmetic_v<T>
    operator T() const { return nb::cast<T>(value); }

    template <class T>
    operator T*() const {
      return value.is_none() ? nullptr : reinterpret_cast<T*>(nb::cast<uintptr_t>(value));
    }

    operator Type() const { return Type{nb::cast<int>(value)}; }

    operator Matrix() const {
      const Fields f(value);
      return {f["type"], f["n_rows"], f["n_columns"], f["panels"]};
    }

    operator Activations() const {
      const Fields f(value);
      return {f["group_size"], f["n_columns"], f["groups"]};
    }

    operator Rotation() const {
      if (value.is_none()) return {};
      const Fields f(value);
      return {f["block_size"], f["signs"], f["order"]};
    }

    operator Product() const {
      const Fields f(value);
      return {f["x"], f["matrix"], f["bias"]};
    }

    operator Selector() const {
      if (value.is_none()) return {};
      const Fields f(value);
      return {f["hidden"], f["predecessors"], f["successors"]};
    }

    operator KvCache() const {
      if (value.is_none()) return {};
      const Fields f(value);
      return {f["key_type"], f["value_type"],   f["n_heads"], f["head_size"], f["window"],
              f["n_tiles"],  f["n_fast_tiles"], f["fast"],    f["slow"]};
    }
  };

  Field operator[](const char* name) const { return {dict_[name]}; }

 private:
  nb::dict dict_;
};

MatMul read_mat_mul(const Fields& f) {
  const nb::object products = f["products"].value, outs = f["outs"].value;
  MatMul op{f["n_rows"], int(nb::len(products)), {}, {}, f["accumulate"]};
  if (op.n_products > kMaxProducts) throw std::invalid_argument("too many products in one MatMul");
  for (int i = 0; i < op.n_products; ++i) {
    op.products[i] = Fields::Field{products[i]};
    op.outs[i] = Fields::Field{outs[i]};
  }
  return op;
}

Op read_op(const std::string& name, const Fields& f) {
  if (name == "Embed") return Embed{f["n_rows"], f["tokens"], f["table"], f["rotation"], f["out"], f["choices"]};
  if (name == "Norm")
    return Norm{f["n_rows"], f["n_columns"], f["x"], f["weight"], f["eps"], f["out"], f["out_stride"]};
  if (name == "LayerNorm")
    return LayerNorm{f["n_rows"], f["n_columns"], f["x"], f["weight"], f["bias"], f["eps"], f["out"]};
  if (name == "Gelu") return Gelu{f["n_rows"], f["n_columns"], f["x"]};
  if (name == "PickColumns")
    return PickColumns{f["n_rows"], f["n_columns"], f["x_stride"], f["x"], f["columns"], f["scale"], f["out"]};
  if (name == "CopyRows") {
    return CopyRows{f["n_rows"], f["n_columns"],   f["source"],       f["source_rows"],
                    f["target"], f["target_rows"], f["target_stride"]};
  }
  if (name == "Prepare") return Prepare{f["n_rows"], f["x"], f["norm"], f["eps"], f["rotation"], f["out"]};
  if (name == "MatMul") return read_mat_mul(f);
  if (name == "SwiGlu") return SwiGlu{f["n_rows"], f["gate"], f["up"], f["out"]};
  if (name == "FullAttention") {
    return FullAttention{f["n_rows"], f["positions"], f["slots"], f["queries"], f["cache"], f["out"]};
  }
  if (name == "StoreKv") {
    return StoreKv{f["n_rows"],  f["positions"],      f["slots"],  f["q"],       f["k"],
                   f["v"],       f["q_norm"],         f["k_norm"], f["eps"],     f["turns"],
                   f["n_pairs"], f["adjacent_pairs"], f["gated"],  f["n_heads"], f["cache"],
                   f["queries"], f["places"],         f["axes"],   f["recent"]};
  }
  if (name == "Attention") {
    return Attention{f["n_rows"],  f["positions"], f["slots"], f["queries"], f["gates"],
                     f["n_heads"], f["cache"],     f["out"],   f["lasts"],   f["recent"]};
  }
  if (name == "BlockConv") {
    return BlockConv{f["n_rows"], f["slots"], f["n_columns"], f["n_taps"], f["n_groups"],  f["side"],
                     f["x"],      f["base"],  f["extra"],     f["out"],    f["accumulate"]};
  }
  if (name == "DeltaNet") {
    return DeltaNet{f["n_spans"],   f["spans"],     f["positions"],  f["n_key_heads"], f["n_value_heads"],
                    f["head_size"], f["conv_size"], f["max_logged"], f["qkv"],         f["z"],
                    f["alpha"],     f["beta"],      f["conv"],       f["a"],           f["dt_bias"],
                    f["norm"],      f["eps"],       f["state"],      f["history"],     f["gates"],
                    f["out"]};
  }
  if (name == "Choose") {
    return Choose{f["n_rows"],      f["n_vocab"], f["max_top"], f["max_proposed"], f["logits"],   f["settings"],
                  f["adjustments"], f["choices"], f["top"],     f["masks"],        f["proposed"], f["first_choice"]};
  }
  if (name == "Walk") {
    return Walk{f["n_spans"],  f["spans"],    f["tokens"],      f["n_candidates"], f["top"],          f["vocabulary"],
                f["selector"], f["settings"], f["adjustments"], f["choices"],      f["first_choice"], f["proposed"]};
  }
  throw std::invalid_argument("unknown op " + name);
}

nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> allocate(size_t n_bytes) {
  auto* memory = new Memory(n_bytes);
  const nb::capsule owner(memory, [](void* owned) noexcept { delete static_cast<Memory*>(owned); });
  return {memory->data(), {n_bytes}, owner};
}

template <bool ForGpu>
void repack_rows(Executor& executor, int id, const nb::bytes& rows, int n_rows, int n_columns, const Array& panels) {
  const Type type{id};
  const GpuLayout gpu = gpu_layout(type);
  const size_t stride =
      ForGpu ? size_t{4} * gpu.unit_words * ceil_div(n_columns, gpu.unit_columns) : panel_bytes(type, n_columns);
  if (n_rows <= 0 || panels.nbytes() < ceil_div(n_rows, kLanes) * stride) {
    throw std::invalid_argument("the rows do not fit the panels");
  }
  const auto* data = static_cast<const uint8_t*>(rows.data());
  const size_t row_bytes = rows.size() / n_rows;
  nb::gil_scoped_release released;
  executor.repack(ForGpu ? repack_for_gpu : repack_for_cpu, type, data, row_bytes, n_rows, n_columns,
                  static_cast<uint8_t*>(panels.data()), stride);
}

nb::dict stop_profile(Executor& executor) {
  nb::dict costs;
  for (const auto& [name, cost] : executor.stop_profile()) {
    costs[name.c_str()] = nb::make_tuple(cost.seconds, cost.n_bytes, cost.n_multiply_adds);
  }
  return costs;
}

nb::tuple measure_roofs_of(Executor& executor) {
  const Roofs roofs = executor.measure_roofs();
  return nb::make_tuple(roofs.bytes_per_second, roofs.multiply_adds_per_second);
}

nb::tuple gpu_layout_fields(int type) {
  const GpuLayout l = gpu_layout(Type{type});
  return nb::make_tuple(l.float_bits, l.is_bfloat, l.base3, l.bits, l.group_size, l.zero, l.n_terms, l.float_terms,
                        l.unit_columns, l.unit_words);
}

}  // namespace
}  // namespace gg

NB_MODULE(_native, m) {
  using namespace gg;
  // Daemon threads may still hold an executor when Python exits.
  nb::set_leak_warnings(false);
  m.attr("PANEL_ROWS") = kLanes;
  m.attr("CPU_LAYOUT_VERSION") = kCpuLayoutVersion;
  m.attr("GPU_LAYOUT_VERSION") = kGpuLayoutVersion;
  m.def("instruction_sets", instruction_sets);
  m.def("allocate", allocate);
  bind_codecs(m);
  m.def("gpu_layout", gpu_layout_fields);
  m.def("panel_bytes", [](int type, int n_columns) { return panel_bytes(Type{type}, n_columns); });
  m.def("group_size", [](int type) {
    return with_format(Type{type}, []<class Format>(Format) { return Format::kIsFloat ? 0 : Format::Group::kSize; });
  });
  m.def("activation_row_bytes", [](int type, int n_columns) {
    return with_format(Type{type}, [&]<class Format>(Format) {
      return ceil_div(n_columns, Format::Group::kSize) * sizeof(typename Format::Group);
    });
  });
  nb::class_<Program>(m, "Program")
      .def(nb::init<>())
      .def("add", [](Program& program, const std::string& name, nb::dict fields) {
        program.ops.push_back(read_op(name, Fields(fields)));
      });
  nb::class_<Executor>(m, "Executor")
      .def(nb::init<int, const std::string&>())
      .def("run", &Executor::run, nb::call_guard<nb::gil_scoped_release>())
      .def("start_profile", &Executor::start_profile)
      .def("stop_profile", stop_profile)
      .def("measure_roofs", measure_roofs_of)
      .def("repack_for_cpu", repack_rows<false>)
      .def("repack_for_gpu", repack_rows<true>);
}
