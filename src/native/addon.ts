/// <reference path="./node-gyp-build.d.ts" />
import { release } from "node:os";
import loadBuild from "node-gyp-build";
import { packageRoot } from "../package.ts";
import { Refusal } from "../util/errors.ts";

let addon: unknown;

export function isSupportedKernel(version: string): boolean {
  const [major = 0, minor = 0] = version.split(".").map((part) => Number.parseInt(part, 10));
  return major > 5 || (major === 5 && minor >= 14);
}

/** The addon, as the part of it that the caller describes. */
export function loadAddon<T>(): T {
  if (addon === undefined) {
    if (process.platform !== "linux" || !isSupportedKernel(release())) {
      const found = `${process.platform} ${release()}`;
      throw new Refusal("unsupported", `volready needs Linux 5.14 or later, and this is ${found}`);
    }
    addon = loadBuild(packageRoot);
  }
  return addon as T;
}
