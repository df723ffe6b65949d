#pragma once

#include <napi.h>

#include <memory>

#include "ops/root/root.h"

// JavaScript ends it with `closeRoot`.
Napi::Value handleFor(Napi::Env env, std::shared_ptr<ops::Root> root);
// The root behind a handle from `openRoot`. Throws if the handle is closed or is no root's.
std::shared_ptr<ops::Root> rootOf(const Napi::Value& handle);

Napi::Object filesystemToJs(Napi::Env env, const sys::FilesystemStat& filesystem);
