// One instruction set's build of every kernel but the linear layer's. CMake compiles this file once for each.
#include "build.h"

#include "attention/append.h"
#include "attention/attend.h"
#include "attention/sparse.h"
#include "attention/weigh.h"
#include "delta/recurrence.h"
#include "program/tokens.h"

#define KVFOLD_QUOTE(name) #name
#define KVFOLD_NAME(name) KVFOLD_QUOTE(name)

namespace kvfold::KVFOLD_BUILD {

extern const Build build;
const Build build = {KVFOLD_NAME(KVFOLD_BUILD),
                     {append, scratch_bytes, attend, merge, normalise, weigh, bundle_scratch_bytes, cluster, uncluster,
                      sparse_scratch_bytes, survey, attend_clusters},
                     {delta::scratch_bytes, delta::run},
                     {},  // linear/kernel.cpp has more builds than the rest, and runtime.cpp joins the two
                     {read_row, write_row, token::normalise, token::turn, token::gate, token::add, token::convolve,
                      token::multiply_columns}};

}  // namespace kvfold::KVFOLD_BUILD
