// XFS or ext4 on a disk that takes 1 ms for each I/O. A plain loop device has no latency, and so hides what a cold
// volume costs.
//
//   const disk = new SlowDisk(scratch, "xfs", { files: 100_000 });
//   disk.fill((root) => growTree(root, 0, 100_000));   // at the speed of a loop device
//   disk.remountCold();                                // before each timed run
import { existsSync, mkdirSync, readFileSync, renameSync } from "node:fs";
import { basename, join } from "node:path";
import { cacheDirectory } from "../../test/guest/cache.ts";
import { deviceOf, imageOf, mountDisk, unmount } from "../../test/support/mounts.ts";
import { run } from "../../test/support/run.ts";
import type { Scratch } from "../../test/support/scratch.ts";
import { compile } from "../engine/peers.ts";
import { type Filesystem, mountFor } from "../engine/tree.ts";

/** Room for so many files, or a size and the defaults of mkfs, as a driver formats a volume. */
export type Size = { files: number } | { gigabytes: number };

/** What a cloud sells. */
export interface Caps {
  iops: number;
  megabytesPerSecond: number;
}

export interface Requests {
  reads: number;
  writes: number;
  bytes: number;
}

/** A state of the disk that is made once, and then kept in the cache directory. */
export interface Image {
  name: string;
  /** The state that `write` starts from. Without it, that is the disk as it was formatted. */
  base?: Image;
  write(root: string): unknown;
}

const latencyMicroseconds = 1000;
/** Kubernetes' mount-utils reserves no blocks. The rest undoes the denser inodes of `mountDisk`. */
const driversMkfsArgs = { xfs: [], ext4: ["-m", "0", "-i", "16384"] };

const copyImage = (from: string, to: string): string => run("cp", "--sparse=always", from, to);

export class SlowDisk {
  /** The filesystem's root. It is unmounted with the scratch. */
  readonly path: string;
  /** The image, as the server shows it. */
  readonly #served: string;
  readonly #mountOptions: string;
  /** From the next `remountCold` on. 0 is no cap. */
  caps: Caps = { iops: 0, megabytesPerSecond: 0 };
  #atMount: Requests = { reads: 0, writes: 0, bytes: 0 };

  constructor(scratch: Scratch, filesystem: Filesystem, size: Size) {
    this.#mountOptions = filesystem === "ext4" ? "noinit_itable" : "defaults";
    this.path =
      "files" in size
        ? mountFor(scratch, filesystem, size.files)
        : mountDisk(scratch, filesystem, {
            megabytes: size.gigabytes * 1024,
            mkfsArgs: driversMkfsArgs[filesystem],
          });
    const libfuse = run("pkg-config", "--cflags", "--libs", "fuse3").trim().split(/\s+/);
    const directory = scratch.dir();
    run(compile("support/slow-disk.cc", ...libfuse), imageOf(this.path), directory);
    this.#served = join(directory, "disk");
  }

  /** Runs `write` with the latency off, and leaves the disk cold and slow. */
  fill(write: (root: string) => unknown): void {
    this.remountFast();
    write(this.path);
    this.remountCold();
  }

  /** Makes the image, unless it is kept already. Returns its file. */
  keep({ name, base, write }: Image): string {
    const kept = join(cacheDirectory, `bench-${name}.img`);
    if (existsSync(kept)) return kept;
    if (base) this.restore(base);
    write(this.path);
    mkdirSync(cacheDirectory, { recursive: true });
    this.remountFast(() => copyImage(imageOf(this.path), `${kept}.partial`));
    renameSync(`${kept}.partial`, kept);
    return kept;
  }

  /** Puts the disk in that state, with the latency off. */
  restore(image: Image): void {
    const kept = this.keep(image);
    this.remountFast(() => copyImage(kept, imageOf(this.path)));
  }

  /** Turns the latency off, until `remountCold`. */
  remountFast(whileUnmounted?: () => unknown): void {
    this.#unmount();
    whileUnmounted?.();
    run("mount", "-o", `loop,${this.#mountOptions}`, imageOf(this.path), this.path);
  }

  /** Empties the filesystem's caches. Nothing else may have it mounted, or they would stay. */
  remountCold(device = "--find"): void {
    const mounts = run("findmnt", "-no", "TARGET", "--source", deviceOf(this.path)).trim();
    if (mounts !== this.path) throw new Error(`the disk is still in use, at:\n${mounts}`);
    this.#unmount();
    const slow = run("losetup", device, "--show", "--direct-io=on", this.#served).trim();
    try {
      this.#setSpeed(latencyMicroseconds, this.caps.iops, this.caps.megabytesPerSecond);
      run("mount", "-o", this.#mountOptions, slow, this.path);
    } finally {
      // A device that is in use is detached with its last mount.
      run("losetup", "--detach", slow);
    }
    this.#atMount = this.#requests();
  }

  /** What the device has served since `remountCold`. */
  requestsSinceMount(): Requests {
    const [now, then] = [this.#requests(), this.#atMount];
    return { reads: now.reads - then.reads, writes: now.writes - then.writes, bytes: now.bytes - then.bytes };
  }

  #requests(): Requests {
    const text = readFileSync(`/sys/block/${basename(deviceOf(this.path))}/stat`, "utf8");
    const [reads = 0, , sectorsRead = 0, , writes = 0, , sectorsWritten = 0] = text
      .trim()
      .split(/\s+/)
      .map(Number);
    return { reads, writes, bytes: (sectorsRead + sectorsWritten) * 512 };
  }

  /** Nothing times the writeback that this brings, so it goes at full speed. */
  #unmount(): void {
    this.#setSpeed(0, 0, 0);
    unmount(this.path);
    // The filesystem lives on for as long as another mount namespace has a copy of the mount.
    const awaitRelease = 'while [ -n "$(losetup -j "$0"; losetup -j "$1")" ]; do sleep 0.1; done';
    run("timeout", "120", "sh", "-c", awaitRelease, imageOf(this.path), this.#served);
  }

  #setSpeed(...speed: number[]): void {
    run("setfattr", "-n", "user.speed", "-v", speed.join(" "), this.#served);
  }
}
