#pragma once

#include "common/elementwise_program.h"
#include "common/expect.h"

namespace infiniops {

// Runs a short program on each element. Only `fuse` makes this operator, as a step of a run.
//
// The outputs are dense and have one shape, to which the inputs broadcast. Each operand is float32,
// float16, bfloat16 or bool.
struct Elementwise {
  static constexpr const char* kName = "elementwise";
  static constexpr DType kBool = DType::kBytes1;

  Tensor outputs[elementwise::kMaxOutputs], inputs[elementwise::kMaxInputs];
  elementwise::Program program;

  template <class Binder>
  void Bind(Binder& bind) {
    std::string_view text;
    bind.Option("program", text);
    if (const Status parsed = program.Parse(text); !parsed.ok()) return bind.Fail(parsed.message());
    for (int i = 0; i < program.outputs(); ++i) bind.Output("output", outputs[i]);
    for (int i = 0; i < program.inputs(); ++i) bind.Input("input", inputs[i]);
  }

  // An input as rows of the outputs' shape.
  struct InputRows {
    Rows<const char> rows;
    int64_t step;  // In elements, from one column to the next. It is 0 if they repeat.
  };

  struct Layout {
    int64_t rows, columns;
    InputRows inputs[elementwise::kMaxInputs];
  };

  // A row covers as many of the last axes as are evenly spaced in every input.
  Layout layout() const {
    const Shape& shape = outputs[0].shape;
    const int count = program.inputs();
    Tensor wide[elementwise::kMaxInputs];
    for (int i = 0; i < count; ++i) wide[i] = inputs[i].BroadcastTo(shape);
    Layout made = {1, 1};
    int axes = 0;
    for (; axes < shape.rank; ++axes) {
      const int axis = -1 - axes;
      if (shape[axis] == 1) continue;
      bool continues = true;
      for (int i = 0; i < count; ++i) {
        if (made.columns == 1) made.inputs[i].step = wide[i].stride(axis);
        continues &= wide[i].stride(axis) == made.inputs[i].step * made.columns;
      }
      if (!continues) break;
      made.columns *= shape[axis];
    }
    made.rows = shape.count() / made.columns;
    for (int i = 0; i < count; ++i) made.inputs[i].rows = wide[i].rows<const char>(axes);
    return made;
  }

  Status Validate() const {
    for (int i = 0; i < program.outputs(); ++i) {
      INFINIOPS_TRY(ExpectFloatOrBool("output", outputs[i]));
      if (outputs[i].shape != outputs[0].shape || !outputs[i].IsDense()) {
        return InvalidArgument("each output must be dense and ", outputs[0].shape, ", got ",
                               outputs[i].shape);
      }
    }
    for (int i = 0; i < program.inputs(); ++i) {
      INFINIOPS_TRY(ExpectFloatOrBool("input", inputs[i]));
      INFINIOPS_TRY(ExpectBroadcastable("input", inputs[i], outputs[0].shape));
    }
    return {};
  }

  bool empty() const { return outputs[0].empty(); }

 private:
  static Status ExpectFloatOrBool(const char* name, const Tensor& tensor) {
    if (IsFloat(tensor.dtype) || tensor.dtype == kBool) return {};
    return InvalidArgument("each ", name, " must be float32, float16, bfloat16 or bool, got ",
                           tensor.dtype);
  }
};

}  // namespace infiniops
