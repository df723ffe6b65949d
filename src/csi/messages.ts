// The few CSI fields that the proxy reads. Requests are never encoded again: the driver gets the original bytes.
// Secrets are not described, so they are never decoded.
import protobuf from "protobufjs";

const { root } = protobuf.parse(`
  syntax = "proto3";
  message Publish {
    string target_path = 4;
    VolumeCapability volume_capability = 5;
    bool readonly = 6;
    repeated Pair volume_context = 8;
  }
  message Pair { string key = 1; string value = 2; }
  message VolumeCapability { Mount mount = 2; AccessMode access_mode = 3; }
  message Mount { string fs_type = 1; repeated string mount_flags = 2; string volume_mount_group = 3; }
  message AccessMode { int32 mode = 1; }
  message VolumePath { string path = 2; }
  message Capabilities { repeated Capability capabilities = 1; }
  message Capability { Rpc rpc = 1; }
  message Rpc { int32 type = 1; }
  message Stats { repeated Usage usage = 1; }
  message Usage { int64 available = 1; int64 total = 2; int64 used = 3; int32 unit = 4; }
`);

export const nodeMethods = {
  capabilities: "/csi.v1.Node/NodeGetCapabilities",
  publish: "/csi.v1.Node/NodePublishVolume",
  unpublish: "/csi.v1.Node/NodeUnpublishVolume",
  stats: "/csi.v1.Node/NodeGetVolumeStats",
} as const;

export const nodeCapabilities = { volumeStats: 2, mountGroup: 6 } as const;
export const usageUnits = { bytes: 1, inodes: 2 } as const;

export interface PublishRequest {
  targetPath: string;
  readOnly: boolean;
  accessMode: number;
  /** Absent for a block volume. Of the flags, which may hold secrets, only one fact is kept. */
  mount?: { fsType: string; group: string; hasContextFlag: boolean };
  /** May hold service-account tokens. */
  attributes: Map<string, string>;
}

export interface VolumeUsage {
  available: number;
  total: number;
  used: number;
  unit: number;
}

interface PublishMessage {
  targetPath: string;
  readonly: boolean;
  volumeContext: { key: string; value: string }[];
  volumeCapability: {
    mount: { fsType: string; mountFlags: string[]; volumeMountGroup: string } | null;
    accessMode: { mode: number } | null;
  } | null;
}

/** Undefined for bytes that are no such message. */
function decode<T>(name: string, bytes: Buffer): T | undefined {
  const type = root.lookupType(name);
  try {
    // The reader that protobufjs picks for a Buffer would accept a string that is cut short.
    return type.toObject(type.decode(new protobuf.Reader(bytes)), { defaults: true, longs: Number }) as T;
  } catch {
    return undefined;
  }
}

const encode = (name: string, message: object): Uint8Array => root.lookupType(name).encode(message).finish();

export function readPublish(bytes: Buffer): PublishRequest | undefined {
  const message = decode<PublishMessage>("Publish", bytes);
  if (!message) return undefined;
  const mount = message.volumeCapability?.mount ?? undefined;
  return {
    targetPath: message.targetPath,
    readOnly: message.readonly,
    accessMode: message.volumeCapability?.accessMode?.mode ?? 0,
    mount: mount && {
      fsType: mount.fsType,
      group: mount.volumeMountGroup,
      hasContextFlag: mount.mountFlags.some((flag) => /(^|,)context=/.test(flag)),
    },
    attributes: new Map(message.volumeContext.map(({ key, value }) => [key, value])),
  };
}

/** The path in an unpublish or a stats request; both keep it in the same field. */
export function readVolumePath(bytes: Buffer): string | undefined {
  return decode<{ path: string }>("VolumePath", bytes)?.path || undefined;
}

export function readCapabilities(bytes: Buffer): number[] | undefined {
  const message = decode<{ capabilities: { rpc: { type: number } | null }[] }>("Capabilities", bytes);
  return message?.capabilities.flatMap(({ rpc }) => (rpc ? [rpc.type] : []));
}

/** Appending to a message adds to its repeated fields, so the driver's own bytes stay as they are. */
export function withCapabilities(bytes: Buffer, types: number[]): Buffer {
  const capabilities = types.map((type) => ({ rpc: { type } }));
  return Buffer.concat([bytes, encode("Capabilities", { capabilities })]);
}

export function readUsage(bytes: Buffer): VolumeUsage[] | undefined {
  return decode<{ usage: VolumeUsage[] }>("Stats", bytes)?.usage;
}

/** Replaces the figures of a stats response; other fields, such as its condition, stay. Undefined if malformed. */
export function withUsage(bytes: Buffer, usage: VolumeUsage[]): Buffer | undefined {
  const usageField = 1;
  const parts = [encode("Stats", { usage })];
  const reader = new protobuf.Reader(bytes);
  try {
    while (reader.pos < reader.len) {
      const start = reader.pos;
      const tag = reader.uint32();
      reader.skipType(tag & 7);
      if (tag >>> 3 !== usageField) parts.push(bytes.subarray(start, reader.pos));
    }
  } catch {
    return undefined;
  }
  return Buffer.concat(parts);
}
