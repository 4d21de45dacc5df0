// hvdbind._native.Bucket: one pass over all the gradients that an op reduces together.
// A bucket is constant, so any thread that has the GIL may call it. It lets go of the GIL for a
// long pass, while its caller keeps the memory alive.
#pragma once

#include "base/kernels.h"
#include "python/types.h"

namespace hvdbind::python {

class Bucket {
  public:
    struct Member {
        Dtype dtype;
        char* address;
        size_t bytes;
    };

    Bucket(std::vector<Member> members, Ref form)
        : members_(std::move(members)), form_(std::move(form)) {}
    explicit Bucket(Arguments arguments);

    Ref form(Arguments /*arguments*/) const { return form_; }
    Ref inspect(Arguments arguments) const;
    Ref pack(Arguments arguments) const;
    Ref unpack(Arguments arguments) const;

  private:
    std::vector<char*> to_copies(PyObject* addresses) const;
    Ref read(char* const* copies, double factor) const;
    template <class Visit>
    void for_each_member(Visit visit) const;

    const std::vector<Member> members_;
    const Ref form_;
};

}  // namespace hvdbind::python
