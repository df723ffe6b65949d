// XFS or ext4 on a disk that takes 1 ms for each I/O. A plain loop device has no latency, and so hides what a cold
// volume costs.
//
//   const disk = new SlowDisk(scratch, "xfs", { files: 100_000 });
//   disk.fill((root) => growTree(root, 0, 100_000));   // at the speed of a loop device
//   disk.remountCold();                                // before each timed run
import { existsSync, mkdirSync, readFileSync, renameSync } from "node:fs";
import { basename, join } from "node:path";
import { cacheDirectory } from "../../test/guest/cache.ts";
import { imageOf, remountDisk, unmount } from "../../test/support/mounts.ts";
import { run } from "../../test/support/run.ts";
import type { Scratch } from "../../test/support/scratch.ts";
import { type Filesystem, mountFor } from "../engine/tree.ts";

export interface SlowDiskOptions {
  /** How many it must have room for. */
  files: number;
  latencyMicroseconds?: number;
  mkfsArgs?: string[];
}

/** What a cloud sells. */
export interface Caps {
  iops: number;
  megabytesPerSecond: number;
}

export interface Requests {
  reads: number;
  writes: number;
}

export class SlowDisk {
  /** The filesystem's root. It is unmounted with the scratch. */
  readonly path: string;
  readonly #scratch: Scratch;
  readonly #server: string;
  readonly #latency: number;
  readonly #mountOptions: string;
  /** From the next `remountCold` on. 0 is no cap. */
  caps: Caps = { iops: 0, megabytesPerSecond: 0 };
  /** The directory of each server, by its arguments. */
  readonly #served = new Map<string, string>();
  #atMount: Requests = { reads: 0, writes: 0 };

  constructor(
    scratch: Scratch,
    filesystem: Filesystem,
    { files, latencyMicroseconds = 1000, mkfsArgs }: SlowDiskOptions,
  ) {
    this.#scratch = scratch;
    this.#latency = latencyMicroseconds;
    this.#mountOptions = filesystem === "ext4" ? "noinit_itable" : "defaults";
    this.#server = join(scratch.dir(), "slow-disk");
    const libfuse = run("pkg-config", "--cflags", "--libs", "fuse3").trim().split(/\s+/);
    run(
      "g++",
      "-std=gnu++20",
      "-O2",
      "-o",
      this.#server,
      join(import.meta.dirname, "slow-disk.cc"),
      ...libfuse,
    );
    this.path = mountFor(scratch, filesystem, files, mkfsArgs);
  }

  /** Runs `write` with the latency off, and leaves the disk cold and slow. */
  fill(write: (root: string) => unknown): void {
    this.remountFast();
    write(this.path);
    this.remountCold();
  }

  /** Keeps what `write` has made in the cache directory under `name`, and copies it from there the next time. */
  fillOnce(name: string, write: (root: string) => unknown): void {
    const kept = join(cacheDirectory, `bench-${name}.img`);
    const isKept = existsSync(kept);
    if (!isKept) write(this.path);
    unmount(this.path);
    if (isKept) {
      run("cp", kept, imageOf(this.path));
    } else {
      mkdirSync(cacheDirectory, { recursive: true });
      run("cp", imageOf(this.path), `${kept}.partial`);
      renameSync(`${kept}.partial`, kept);
    }
    run("mount", "-o", `loop,${this.#mountOptions}`, imageOf(this.path), this.path);
  }

  /** Turns the latency off, until `remountCold`. */
  remountFast(): void {
    remountDisk(this.path, this.#mountOptions);
  }

  /** Empties the filesystem's caches. Nothing else may have it mounted, or they would stay. */
  remountCold(device = "--find"): void {
    const mounts = run("findmnt", "-no", "TARGET", "--source", this.#device()).trim();
    if (mounts !== this.path) throw new Error(`the disk is still in use, at:\n${mounts}`);
    unmount(this.path);
    const slow = run("losetup", device, "--show", "--direct-io=on", join(this.#serve(), "disk")).trim();
    try {
      run("mount", "-o", this.#mountOptions, slow, this.path);
    } finally {
      // A device that is in use is detached with its last mount.
      run("losetup", "--detach", slow);
    }
    this.#atMount = this.#requests();
  }

  /** What the device has served since `remountCold`. */
  requestsSinceMount(): Requests {
    const { reads, writes } = this.#requests();
    return { reads: reads - this.#atMount.reads, writes: writes - this.#atMount.writes };
  }

  #requests(): Requests {
    const fields = readFileSync(`/sys/block/${basename(this.#device())}/stat`, "utf8")
      .trim()
      .split(/\s+/);
    return { reads: Number(fields[0]), writes: Number(fields[4]) };
  }

  #device(): string {
    return run("findmnt", "-no", "SOURCE", this.path).trim();
  }

  #serve(): string {
    const speed = [this.#latency, this.caps.iops, this.caps.megabytesPerSecond].map(String);
    let directory = this.#served.get(speed.join());
    if (!directory) {
      directory = this.#scratch.dir();
      run(this.#server, imageOf(this.path), directory, ...speed);
      this.#served.set(speed.join(), directory);
    }
    return directory;
  }
}
