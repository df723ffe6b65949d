import type { Socket } from "node:net";
import { loadAddon } from "./addon.ts";

export interface KernelFeatures {
  openat2: boolean;
  fchmodat2: boolean;
  quotactlFd: boolean;
  statxMountId: boolean;
}

interface ServiceAddon {
  peerCredentials(fd: number): { pid: number; uid: number };
  sendDatagram(address: string, text: string): void;
  tryLockFile(fd: number): boolean;
  exchangeNames(one: string, other: string): void;
  unlockFile(fd: number): void;
  trimHeap(): void;
  kernelFeatures(): KernelFeatures;
}

const addon = (): ServiceAddon => loadAddon<ServiceAddon>();

/** Who connected, as the kernel saw it then. The pid is 0 for a process outside this PID namespace. */
export function peerCredentials(socket: Socket): { pid: number; uid: number } | undefined {
  // Node has no public way to a socket's descriptor.
  const fd = (socket as { _handle?: { fd?: number } })._handle?.fd ?? -1;
  return fd < 0 ? undefined : addon().peerCredentials(fd);
}

/** Sends to a Unix datagram socket, which Node cannot. A leading "@" means the abstract namespace. */
export const sendDatagram = (address: string, text: string): void => addon().sendDatagram(address, text);

/** Takes an exclusive flock(2) without waiting. False if another holds it. */
export const tryLock = (fd: number): boolean => addon().tryLockFile(fd);

/** renameat2(2) with RENAME_EXCHANGE. */
export const exchangeNames = (one: string, other: string): void => addon().exchangeNames(one, other);

export const unlock = (fd: number): void => addon().unlockFile(fd);

/** Returns malloc's free pages to the kernel. */
export const trimHeap = (): void => addon().trimHeap();

/** Asks the kernel itself, since vendors backport calls and sandboxes hide them. */
export const kernelFeatures = (): KernelFeatures => addon().kernelFeatures();
