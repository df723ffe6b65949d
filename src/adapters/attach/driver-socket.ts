// Puts the proxy in front of a driver, and takes it away again, with no edit to the driver. kubelet dials the
// registered path anew for each call, so it is enough to change what that path names:
//
//   csi.sock            a relative symlink to the proxy's socket, so that it works in any container
//   csi.sock.volready   the proxy's socket
//   csi.sock.driver     a hard link to the driver's socket; never a symlink, so the proxy cannot dial itself
//
// kubelet asks for capabilities and publishes in two dials (csiMountMgr.SetUpAt). If it hears VOLUME_MOUNT_GROUP
// from the proxy and then reaches the driver, nobody sets the group. So the symlink's mtime is a lease: the daemon
// renews it all the time and with each such answer, and others hand the socket back only once it has run out.
//
// Any of the processes may freeze between two calls, so they share no lock. Who hands back first makes a spare
// link to the driver's socket, then reads the lease, then swaps the spare in. The daemon first renews the lease,
// then deletes all spares, then looks at the path. Either the one sees the new lease or loses its spare, or the
// other sees that the socket has been handed back.
import {
  type BigIntStats,
  linkSync,
  lstatSync,
  lutimesSync,
  readlinkSync,
  renameSync,
  symlinkSync,
  unlinkSync,
} from "node:fs";
import { basename } from "node:path";
import { exchangeNames } from "../../platform/native/service.ts";
import { errnoOf } from "../../platform/util/errors.ts";

/** How long kubelet is given to get from hearing the capability to its publish. It takes milliseconds. */
export const gapMs = 6000;
/** Longer than the gap, so that a working daemon hands back first. Some drivers restart after 10 s of failed probes. */
export const leaseMs = 7500;
/** For a guard that is told to stop. A forced deletion kills it and the daemon 2 s after SIGTERM. */
export const lastLeaseMs = 1250;
export const renewSeconds = 0.4;

const actors = ["daemon", "guard", "detach"] as const;
export type Actor = (typeof actors)[number];

function unlessGone<T>(call: () => T): T | undefined {
  try {
    return call();
  } catch (error) {
    // readlink answers EINVAL once the symlink has been replaced.
    if (["ENOENT", "ENOTDIR", "EINVAL"].includes(errnoOf(error) ?? "")) return undefined;
    throw error;
  }
}

export const entryAt = (path: string): BigIntStats | undefined =>
  unlessGone(() => lstatSync(path, { bigint: true, throwIfNoEntry: false }));

/** Not rmSync, which in some versions of Node follows a symlink and so leaves a dangling one. */
export const remove = (path: string): void => unlessGone(() => unlinkSync(path));

export class DriverSocket {
  readonly proxy: string;
  readonly driver: string;

  /** `endpoint` is the path that the driver registered with kubelet. */
  constructor(readonly endpoint: string) {
    this.proxy = `${endpoint}.volready`;
    this.driver = `${endpoint}.driver`;
  }

  get isAttached(): boolean {
    return this.#leadsToProxy(this.endpoint);
  }

  /** Whether the endpoint is once more the socket that was taken over, and not that of a restarted driver. */
  get isHandedBack(): boolean {
    const found = entryAt(this.endpoint);
    return found !== undefined && found.ino === entryAt(this.driver)?.ino;
  }

  /** Changes with each renewal; undefined unless attached. It is never read as a time, since clocks jump. */
  get lease(): string | undefined {
    const link = this.isAttached ? entryAt(this.endpoint) : undefined;
    return link?.isSymbolicLink() ? `${link.ino} ${link.mtimeNs}` : undefined;
  }

  /** True if kubelet's dials will reach the proxy for the length of a lease, unless the driver restarts. */
  renew(): boolean {
    if (!this.isAttached) return false;
    const now = new Date();
    unlessGone(() => lutimesSync(this.endpoint, now, now));
    this.#removeSpares();
    return this.isAttached;
  }

  /** The endpoint must be the driver's socket. At no moment is there nothing to dial. */
  takeOver(): void {
    const spare = this.#spareOf("daemon");
    this.#removeSpares();
    linkSync(this.endpoint, spare);
    renameSync(spare, this.driver);
    // rename(2) does nothing if both names are links to one inode.
    remove(spare);
    this.#linkToProxy(spare);
    exchangeNames(spare, this.endpoint);
    // A driver that restarted just now has left a newer socket.
    if (entryAt(spare)?.isSocket()) renameSync(spare, this.driver);
    remove(spare);
  }

  /** For an endpoint that was deleted while the driver still listens. */
  restoreLink(): void {
    this.#linkToProxy(this.endpoint);
  }

  /** Lets kubelet reach the driver directly, unless the lease is no longer `lease`. True if it did. */
  handBack(actor: Actor, lease: string): boolean {
    const spare = this.#spareOf(actor);
    remove(spare);
    if (!entryAt(this.driver)) {
      // The driver's socket was deleted. The symlink could only keep a new one from binding.
      if (this.lease !== lease) return false;
      remove(this.endpoint);
      return true;
    }
    linkSync(this.driver, spare);
    try {
      if (this.lease !== lease) return false;
      exchangeNames(spare, this.endpoint);
      // A driver that restarted just now keeps its new socket.
      if (entryAt(spare)?.isSocket()) renameSync(spare, this.endpoint);
      return true;
    } catch (error) {
      if (entryAt(spare) && this.isAttached) throw error;
      return false;
    } finally {
      remove(spare);
    }
  }

  /** Leaves the driver's directory as it was. Only for whoever holds the record's lock, once handed back. */
  tidy(): void {
    this.#removeSpares();
    for (const path of [this.proxy, this.driver]) if (entryAt(path)?.isSocket()) remove(path);
  }

  #leadsToProxy(path: string): boolean {
    return unlessGone(() => readlinkSync(path)) === basename(this.proxy);
  }

  #linkToProxy(path: string): void {
    symlinkSync(basename(this.proxy), path);
  }

  #spareOf(actor: Actor): string {
    return `${this.proxy}-${actor}`;
  }

  #removeSpares(): void {
    for (const actor of actors) remove(this.#spareOf(actor));
  }
}
