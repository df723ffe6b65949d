// The CSI node service and kubelet's plugin registration, as far as the tests speak them. The proxy does not
// use this description, and a real kubelet checks it.
import protobuf from "protobufjs";

const { root } = protobuf.parse(`
  syntax = "proto3";
  message Empty {}
  message NodeInfo { string node_id = 1; }
  message Capabilities { repeated Capability capabilities = 1; }
  message Capability { Rpc rpc = 1; }
  message Rpc { int32 type = 1; }
  message Publish {
    string volume_id = 1;
    string staging_target_path = 3;
    string target_path = 4;
    VolumeCapability volume_capability = 5;
    bool readonly = 6;
    map<string, string> secrets = 7;
    map<string, string> volume_context = 8;
  }
  message Stage {
    string volume_id = 1;
    string staging_target_path = 3;
    VolumeCapability volume_capability = 4;
    map<string, string> secrets = 5;
    map<string, string> volume_context = 6;
  }
  message VolumeCapability { Empty block = 1; Mount mount = 2; AccessMode access_mode = 3; }
  message Mount { string fs_type = 1; repeated string mount_flags = 2; string volume_mount_group = 3; }
  message AccessMode { int32 mode = 1; }
  message VolumePath { string volume_id = 1; string path = 2; }
  message Stats { repeated Usage usage = 1; Condition condition = 2; }
  message Usage { int64 available = 1; int64 total = 2; int64 used = 3; int32 unit = 4; }
  message Condition { bool abnormal = 1; string message = 2; }
  message PluginInfo { string type = 1; string name = 2; string endpoint = 3; repeated string versions = 4; }
`);

// biome-ignore lint/suspicious/noExplicitAny: tests assert on the shape of what arrives
export type Message = any;

const method = (path: string, request: string, response: string) => ({ path, request, response });

export const methods = {
  info: method("/csi.v1.Node/NodeGetInfo", "Empty", "NodeInfo"),
  capabilities: method("/csi.v1.Node/NodeGetCapabilities", "Empty", "Capabilities"),
  stage: method("/csi.v1.Node/NodeStageVolume", "Stage", "Empty"),
  unstage: method("/csi.v1.Node/NodeUnstageVolume", "VolumePath", "Empty"),
  publish: method("/csi.v1.Node/NodePublishVolume", "Publish", "Empty"),
  unpublish: method("/csi.v1.Node/NodeUnpublishVolume", "VolumePath", "Empty"),
  stats: method("/csi.v1.Node/NodeGetVolumeStats", "VolumePath", "Stats"),
  pluginInfo: method("/pluginregistration.Registration/GetInfo", "Empty", "PluginInfo"),
  registered: method("/pluginregistration.Registration/NotifyRegistrationStatus", "Empty", "Empty"),
};
export type MethodName = keyof typeof methods;

export const encode = (type: string, message: Message): Buffer =>
  Buffer.from(root.lookupType(type).encode(message).finish());

export function decode(type: string, bytes: Buffer): Message {
  const described = root.lookupType(type);
  return described.toObject(described.decode(bytes), { defaults: true, longs: Number });
}

export const asIs = (bytes: Buffer): Buffer => bytes;
