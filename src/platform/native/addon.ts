/// <reference path="./node-gyp-build.d.ts" />
import { release } from "node:os";
import loadBuild from "node-gyp-build";
import { packageRoot } from "../../package.ts";
import { Refusal } from "../util/errors.ts";

let addon: unknown;

/** From Linux 5.8 statx tells mounts apart. What came later is probed for: quotas need 5.14, and mapped mounts 5.12. */
export function isSupportedKernel(version: string): boolean {
  const [major = 0, minor = 0] = version.split(".").map((part) => Number.parseInt(part, 10));
  return major > 5 || (major === 5 && minor >= 8);
}

/** The addon, as the part of it that the caller describes. */
export function loadAddon<T>(): T {
  if (addon === undefined) {
    if (process.platform !== "linux" || !isSupportedKernel(release())) {
      const found = `${process.platform} ${release()}`;
      throw new Refusal("unsupported", `volready needs Linux 5.8 or later, and this is ${found}`);
    }
    addon = loadBuild(packageRoot);
  }
  return addon as T;
}
