// Gives one run of the tests a directory in which all its workers share the packages that they build.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

export default function setup(): () => void {
  const directory = mkdtempSync(join(tmpdir(), "volready-packages-"));
  process.env.VOLREADY_PACKAGES = directory;
  return () => rmSync(directory, { recursive: true });
}
