#include "codec_bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include "encode_blocks.h"

namespace nb = nanobind;

namespace gg {
namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// The caller makes rows whole blocks, and sizes `out` for them.
std::pair<double, double> encode(int type, const Array<const float, 2>& rows, const Array<const float, 1>& importance,
                                 const Array<uint8_t, 2>& out) {
  if (!rows.size() || out.shape(0) != rows.shape(0) || (importance.is_valid() && importance.size() != rows.shape(1))) {
    throw std::invalid_argument("the arrays do not fit one another");
  }
  nb::gil_scoped_release released;
  const Loss loss =
      encode_rows(Type{type}, rows.data(), rows.shape(0), rows.shape(1), importance.data(), out.data(), out.shape(1));
  return {loss.error, loss.energy};
}

// NumPy takes several times as long, which would be most of the time that quantizing an F16 file takes.
void widen_halves(const Array<const uint16_t, 1>& halves, const Array<float, 1>& out) {
  const size_t n = halves.size();
  if (out.size() != n) throw std::invalid_argument("the arrays do not fit one another");
  const uint16_t* source = halves.data();
  float* target = out.data();
  nb::gil_scoped_release released;
  for (size_t i = 0; i < n; ++i) target[i] = to_float(Half{source[i]});
}

}  // namespace

void bind_codecs(nb::module_& module) {
  module.def("encode_rows", encode, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().noconvert());
  module.def("widen_halves", widen_halves, nb::arg(), nb::arg().noconvert());
}

}  // namespace gg
