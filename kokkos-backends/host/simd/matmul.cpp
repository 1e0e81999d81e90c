// Shares a product out among the threads, in blocks of its output.
#include "host/select.hpp"
#include "host/simd/gemm.hpp"
#include "host/simd/kernels.hpp"
#include "ops/cpu_tasks.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

bool is_quantised_forward(const ops::Product& product) {
  return is_quantised(product.b.matrix.precision) && product.b.transposed;
}

void multiply_block_of(const ops::Grid& grid, Index block, const ops::Product& product,
                       const Multiplier& multiplier, const Workers& workers, Worker& worker) {
  const Range rows = share_of(product.out.rows, grid.down, block / grid.across, multiplier.tile_rows);
  const Range cols = share_of(product.out.cols, grid.across, block % grid.across, kTileCols);
  multiply_block(product, multiplier, rows, cols, workers, worker);
}

}  // namespace

std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers) {
  return std::make_unique<Kernels>(bf16, integers);
}

bool Kernels::is_tuned(const ops::Product& product) {
  return !product.out.empty() && (!is_quantised_forward(product) || can_multiply_quantised(product));
}

void Kernels::matmul(const ops::Product& product) const {
  if (!is_tuned(product)) return portable::Kernels::matmul(product);
  if (is_quantised_forward(product)) return multiply_quantised(product, workers_);
  const Multiplier& multiplier = multiplier_for(product);
  if (has_few_rows(product, multiplier)) return multiply_few_rows(product, multiplier, workers_);
  const ops::Grid grid = ops::choose_grid(product, multiplier.tile_rows, kTileCols, workers_.count());
  workers_.run_long("host::matmul", grid.down * grid.across, [&](Index block, Worker& worker) {
    multiply_block_of(grid, block, product, multiplier, workers_, worker);
  });
}

void Kernels::multiply_part(const ops::Product& product, Part part, Worker& worker) const {
  if (is_quantised_forward(product)) return multiply_quantised(product, part, worker.scratch());
  const Multiplier& multiplier = multiplier_for(product);
  if (has_few_rows(product, multiplier))
    return multiply_few_rows(product, multiplier, part, workers_, worker);
  const ops::Grid grid = ops::choose_grid(product, multiplier.tile_rows, kTileCols, part.count);
  if (part.number < grid.down * grid.across)
    multiply_block_of(grid, part.number, product, multiplier, workers_, worker);
}

// Where the products differ in size, threads that are done join the others' blocks.
void Kernels::grouped_matmul(Index count, const std::function<ops::Product(Index)>& product) const {
  Index tuned = 0;
  for (Index number = 0; number < count; ++number) {
    const ops::Product each = product(number);
    is_tuned(each) ? static_cast<void>(++tuned) : portable::Kernels::matmul(each);
  }
  if (tuned == 0) return;
  const Index parts = ops::parts_of_each(tuned, workers_.count());
  workers_.run_long("host::grouped_matmul", count * parts, [&](Index task, Worker& worker) {
    const ops::Product each = product(task / parts);
    if (is_tuned(each)) multiply_part(each, {task % parts, parts}, worker);
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
