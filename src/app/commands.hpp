#pragma once

#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "ops/kernels.hpp"

// One file each. Every rank calls the command, which answers --help itself and reports failure by throwing.
namespace lockstep::app {

struct Invocation {
  const comm::Communicator& ranks;
  const Log& log;
  std::vector<std::string> arguments;  // those after the command's name
  ops::Target target = ops::Target::cpu;
};

void prepare(const Invocation& invocation);
void train(const Invocation& invocation);
void pretrain_gpt(const Invocation& invocation);
void branch(const Invocation& invocation);
void replay(const Invocation& invocation);
void plan(const Invocation& invocation);
void eval(const Invocation& invocation);
void generate(const Invocation& invocation);
void export_model(const Invocation& invocation);
void inspect(const Invocation& invocation);
void check(const Invocation& invocation);

void print_version(const Log& log);

}  // namespace lockstep::app
