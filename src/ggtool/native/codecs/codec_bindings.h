// The functions of ggtool._native that weights/codecs.py calls.
#pragma once

#include <nanobind/nanobind.h>

namespace gg {

void bind_codecs(nanobind::module_& module);

}  // namespace gg
