#pragma once

#include <napi.h>

void exportRoot(Napi::Env env, Napi::Object exports);
void exportMounts(Napi::Env env, Napi::Object exports);
void exportRemount(Napi::Env env, Napi::Object exports);
void exportWalk(Napi::Env env, Napi::Object exports);
void exportQuota(Napi::Env env, Napi::Object exports);
void exportService(Napi::Env env, Napi::Object exports);
void exportStarts(Napi::Env env, Napi::Object exports);
void exportPeek(Napi::Env env, Napi::Object exports);
