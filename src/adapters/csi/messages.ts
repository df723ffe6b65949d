// The few CSI fields that the proxy reads. No message is encoded again, so unknown fields keep their bytes.
// Secrets are not described, so they are never decoded.
import protobuf from "protobufjs";

const { root } = protobuf.parse(`
  syntax = "proto3";
  message Publish {
    string volume_id = 1;
    string staging_path = 3;
    string target_path = 4;
    VolumeCapability volume_capability = 5;
    bool readonly = 6;
    repeated Pair volume_context = 8;
  }
  message Pair { string key = 1; string value = 2; }
  message VolumeCapability { Mount mount = 2; AccessMode access_mode = 3; }
  message Mount { string fs_type = 1; repeated string mount_flags = 2; string volume_mount_group = 3; }
  message AccessMode { int32 mode = 1; }
  message VolumePath { string volume_id = 1; string path = 2; }
  message Capabilities { repeated Capability capabilities = 1; }
  message Capability { Rpc rpc = 1; }
  message Rpc { int32 type = 1; }
  message Stats { repeated Usage usage = 1; }
  message Usage { int64 available = 1; int64 total = 2; int64 used = 3; int32 unit = 4; }
`);

export const nodeMethods = {
  capabilities: "/csi.v1.Node/NodeGetCapabilities",
  stage: "/csi.v1.Node/NodeStageVolume",
  unstage: "/csi.v1.Node/NodeUnstageVolume",
  publish: "/csi.v1.Node/NodePublishVolume",
  unpublish: "/csi.v1.Node/NodeUnpublishVolume",
  stats: "/csi.v1.Node/NodeGetVolumeStats",
} as const;

export const nodeCapabilities = { volumeStats: 2, mountGroup: 6 } as const;
export const usageUnits = { bytes: 1, inodes: 2 } as const;

export interface PublishRequest {
  volumeId: string;
  /** Empty for a driver that does not stage. */
  stagingPath: string;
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
  volumeId: string;
  stagingPath: string;
  targetPath: string;
  readonly: boolean;
  volumeContext: { key: string; value: string }[];
  volumeCapability: {
    mount: { fsType: string; mountFlags: string[]; volumeMountGroup: string } | null;
    accessMode: { mode: number } | null;
  } | null;
}

const lengthDelimited = 2;

/** A field of two bytes can cost a hundred once it is decoded, so a limit on size is not enough. */
export const maxFields = 20_000;

/** The field numbers that lead from a stage or publish request to its `volume_mount_group`. */
const pathToGroup = (method: string): number[] => [method === nodeMethods.stage ? 4 : 5, 2, 3];

/** Counts the fields of a message and of those inside it along `path`, and stops once past `most`. */
function countFields(bytes: Uint8Array, [field, ...below]: number[], most: number): number {
  const reader = new protobuf.Reader(bytes);
  let count = 0;
  try {
    for (; reader.pos < reader.len && count <= most; count++) {
      const tag = reader.uint32();
      const descends = tag >>> 3 === field && (tag & 7) === lengthDelimited;
      if (descends) count += countFields(reader.bytes(), below, most - count);
      else reader.skipType(tag & 7);
    }
  } catch {
    // Whoever decodes a malformed message stops at the same place.
  }
  return count;
}

export const hasTooManyFields = (method: string, bytes: Buffer): boolean =>
  countFields(bytes, pathToGroup(method).slice(0, -1), maxFields) > maxFields;

/** Undefined for bytes that are no such message. */
function decode<T>(name: string, bytes: Buffer): T | undefined {
  if (countFields(bytes, [], maxFields) > maxFields) return undefined;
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
    volumeId: message.volumeId,
    stagingPath: message.stagingPath,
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

/** The volume and the path in an unpublish, unstage or stats request; all keep them in the same fields. */
export const readVolume = (bytes: Buffer): { volumeId: string; path: string } | undefined =>
  decode("VolumePath", bytes);

export const unpublishRequest = (volumeId: string, path: string): Buffer =>
  Buffer.from(encode("VolumePath", { volumeId, path }));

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

/** Drops the field that `path` leads to, by field numbers. All other bytes stay. Undefined if malformed. */
function withoutField(bytes: Uint8Array, [field, ...below]: number[]): Buffer | undefined {
  const parts: Uint8Array[] = [];
  const reader = new protobuf.Reader(bytes);
  try {
    while (reader.pos < reader.len) {
      const start = reader.pos;
      const tag = reader.uint32();
      if (tag >>> 3 !== field || (tag & 7) !== lengthDelimited) {
        reader.skipType(tag & 7);
        parts.push(bytes.subarray(start, reader.pos));
        continue;
      }
      const inner = reader.bytes();
      if (below.length === 0) continue;
      const rest = withoutField(inner, below);
      if (!rest) return undefined;
      parts.push(
        rest.length === inner.length
          ? bytes.subarray(start, reader.pos)
          : protobuf.Writer.create().uint32(tag).bytes(rest).finish(),
      );
    }
  } catch {
    return undefined;
  }
  return Buffer.concat(parts);
}

/** A stage or publish request as kubelet sends it to a driver without VOLUME_MOUNT_GROUP. */
export function withoutMountGroup(method: string, bytes: Buffer): Buffer {
  return withoutField(bytes, pathToGroup(method)) ?? bytes;
}

/** Replaces the figures of a stats response; other fields, such as its condition, stay. Undefined if malformed. */
export function withUsage(bytes: Buffer, usage: VolumeUsage[]): Buffer | undefined {
  const usageField = 1;
  const rest = withoutField(bytes, [usageField]);
  return rest && Buffer.concat([encode("Stats", { usage }), rest]);
}
