#include "addon/exports.h"

void exportService(Napi::Env /*env*/, Napi::Object /*exports*/) {}
