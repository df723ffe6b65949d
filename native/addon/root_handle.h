#pragma once

#include <napi.h>

#include <memory>

#include "ops/root.h"

// The root behind a handle from `openRoot`. Throws if the handle is closed or is no root's.
std::shared_ptr<ops::Root> rootOf(const Napi::Value& handle);
