// For a directory on a shared disk a driver reports the whole disk. A tracked volume reports its own size.

import type { Opener } from "../../platform/tree/opener.ts";
import type { ProxyContext } from "./context.ts";
import { status } from "./grpc.ts";
import { readUsage, readVolume, usageUnits, type VolumeUsage, withUsage } from "./messages.ts";
import { type Answer, askDriver, type Call } from "./upstream.ts";

const emptyAnswer = (): Answer => ({
  status: { code: status.OK, details: "" },
  response: Buffer.alloc(0),
});

/** Never starts a walk: until a volume has been measured, the driver's answer stands. */
export async function answerStats({ config, services, volumes }: ProxyContext, call: Call): Promise<Answer> {
  const fromDriver = await askDriver(config.upstream, call);
  // Any other error is news about the volume's health, which kubelet should hear.
  const answer = fromDriver.status.code === status.UNIMPLEMENTED ? emptyAnswer() : fromDriver;
  const reported = answer.response && readUsage(answer.response);
  const path = readVolume(call.request)?.path;
  if (!answer.response || !reported || !path) return fromDriver;

  const volume = await volumes.find(path).catch(() => undefined);
  if (volume?.bytes === undefined || volume.inodes === undefined) return fromDriver;
  // A walk that missed a part of the tree would pass a full volume off as an empty one.
  if (volume.method === "walk" && volume.problem && volume.state === "active") return fromDriver;
  const hasBothUnits = Object.values(usageUnits).every((unit) => reported.some((one) => one.unit === unit));
  const disk = hasBothUnits
    ? reported
    : [...reported, ...(await diskCapacity(services.opener, path).catch(() => []))];

  const figure = (unit: number, used: number, limit?: number): VolumeUsage => {
    const { total = 0, available = 0 } = disk.find((one) => one.unit === unit) ?? {};
    if (!limit) return { unit, used, total, available };
    const belowLimit = Math.max(0, limit - used);
    return { unit, used, total: limit, available: total ? Math.min(belowLimit, available) : belowLimit };
  };
  const usage = [
    figure(usageUnits.bytes, volume.bytes, volume.limitBytes),
    figure(usageUnits.inodes, volume.inodes, volume.limitInodes),
  ];
  const response = withUsage(answer.response, usage);
  return response ? { ...answer, response } : fromDriver;
}

/** Not Node's statfs: on a dead mount it would hold one of the few threads that all file access shares. */
async function diskCapacity(opener: Opener, path: string): Promise<Omit<VolumeUsage, "used">[]> {
  const { statfs } = await opener.inspect(path, { detached: true });
  const { blockSize, blocks, availableBlocks, inodes, freeInodes } = statfs;
  return [
    { unit: usageUnits.bytes, total: blocks * blockSize, available: availableBlocks * blockSize },
    { unit: usageUnits.inodes, total: inodes, available: freeInodes },
  ];
}
