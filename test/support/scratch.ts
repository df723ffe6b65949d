import { chmodSync, mkdirSync, mkdtempSync, readFileSync, realpathSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { run } from "./run.ts";

/** A temporary directory that takes its mounts and processes with it. */
export class Scratch {
  readonly path: string = realpathSync(mkdtempSync(join(tmpdir(), "volready-")));
  readonly #cleanups: (() => unknown)[] = [];
  #made = 0;

  constructor() {
    chmodSync(this.path, 0o755);
  }

  /** A new empty directory with mode 0755, here or in `parent`. */
  dir(parent: string = this.path): string {
    const path = join(parent, `d${this.#made++}`);
    mkdirSync(path);
    chmodSync(path, 0o755);
    return path;
  }

  /** Runs at `dispose`, the latest first. */
  defer(cleanup: () => unknown): void {
    this.#cleanups.push(cleanup);
  }

  async dispose(): Promise<void> {
    try {
      for (const cleanup of this.#cleanups.splice(0).reverse()) await cleanup();
    } finally {
      for (let last = this.#mounts().pop(); last; last = this.#mounts().pop())
        run("umount", "-c", "--lazy", last);
      if (process.getuid?.() !== 0) run("chmod", "-R", "u+rwX", this.path);
      run("rm", "-rf", "--one-file-system", this.path);
    }
  }

  #mounts(): string[] {
    return readFileSync("/proc/self/mountinfo", "utf8")
      .split("\n")
      .map((line) => line.split(" ")[4] ?? "")
      .map((point) =>
        point.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8))),
      )
      .filter((point) => point.startsWith(`${this.path}/`));
  }
}

export async function withScratch<T>(body: (scratch: Scratch) => T | Promise<T>): Promise<T> {
  const scratch = new Scratch();
  try {
    return await body(scratch);
  } finally {
    await scratch.dispose();
  }
}
