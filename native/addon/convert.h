// Between JavaScript values and plain C++. Arguments have been validated in TypeScript.
#pragma once

#include <napi.h>

#include <optional>
#include <string>
#include <vector>

// File names and labels are bytes, so they cross as buffers.
inline Napi::Value toBuffer(Napi::Env env, const std::string& bytes) {
  return Napi::Buffer<char>::Copy(env, bytes.data(), bytes.size());
}

inline Napi::Value toNumber(Napi::Env env, uint64_t count) {
  return Napi::Number::New(env, static_cast<double>(count));
}

template <typename Item, typename Convert>
Napi::Array toArray(Napi::Env env, const std::vector<Item>& items, Convert convert) {
  auto array = Napi::Array::New(env, items.size());
  for (uint32_t index = 0; index < items.size(); ++index) array[index] = convert(env, items[index]);
  return array;
}

inline std::string bytesOf(const Napi::Value& value) {
  if (!value.IsBuffer()) return value.As<Napi::String>();
  const auto buffer = value.As<Napi::Buffer<char>>();
  return {buffer.Data(), buffer.Length()};
}

inline std::vector<std::string> listOf(const Napi::Value& value) {
  const auto array = value.As<Napi::Array>();
  std::vector<std::string> list(array.Length());
  for (uint32_t index = 0; index < list.size(); ++index) list[index] = bytesOf(array.Get(index));
  return list;
}

inline std::optional<uint32_t> numberAt(const Napi::Object& object, const char* key) {
  const Napi::Value value = object.Get(key);
  return value.IsNumber() ? std::optional(value.As<Napi::Number>().Uint32Value()) : std::nullopt;
}

inline std::string textAt(const Napi::Object& object, const char* key) {
  const Napi::Value value = object.Get(key);
  return value.IsString() ? bytesOf(value) : "";
}

inline bool flagAt(const Napi::Object& object, const char* key) {
  return object.Get(key).ToBoolean();
}
