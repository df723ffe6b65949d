#include "addon/exports.h"

void exportQuota(Napi::Env /*env*/, Napi::Object /*exports*/) {}
