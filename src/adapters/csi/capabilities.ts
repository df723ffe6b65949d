import type { ProxyConfig } from "../../platform/config/csi.ts";
import { quote } from "../../platform/util/escape.ts";
import { status } from "./grpc.ts";
import {
  nodeCapabilities,
  nodeMethods,
  readCapabilities,
  withCapabilities,
  withoutMountGroup,
} from "./messages.ts";
import { type Answer, askDriver, type Call, ownAnswer } from "./upstream.ts";

export async function addCapabilities(config: ProxyConfig, call: Call): Promise<Answer> {
  const answer = await askDriver(config.upstream, call);
  const present = answer.response && readCapabilities(answer.response);
  if (!answer.response || !present || present.includes(nodeCapabilities.mountGroup)) return answer;
  const added: number[] = [nodeCapabilities.mountGroup];
  if (config.track && !present.includes(nodeCapabilities.volumeStats))
    added.push(nodeCapabilities.volumeStats);
  return { ...answer, response: withCapabilities(answer.response, added) };
}

/**
 * Whether the driver applies the group itself, or else why that is not known. It is asked at each publish,
 * since an upgrade of the driver may change the answer.
 */
export async function driverSetsGroup(config: ProxyConfig, publish: Call): Promise<boolean | string> {
  const call = { ...publish, method: nodeMethods.capabilities, request: Buffer.alloc(0) };
  const { status: outcome, response } = await askDriver(config.upstream, call);
  if (outcome.code === status.UNIMPLEMENTED) return false;
  if (!response) return status[outcome.code] ?? "UNKNOWN";
  return readCapabilities(response)?.includes(nodeCapabilities.mountGroup) ?? "a malformed answer";
}

/** The call for a driver that did not ask for the group. Some would act on it anyway (azurefile, blob). */
export const withoutGroup = (call: Call): Call => ({
  ...call,
  request: withoutMountGroup(call.method, call.request),
});

export const noCapabilities = ({ upstream }: ProxyConfig, cause: string): Answer =>
  ownAnswer(status.UNAVAILABLE, `the driver at ${quote(upstream)} gave no capabilities (${cause})`);

/** kubelet sends the group with a stage too, once it has heard VOLUME_MOUNT_GROUP. */
export async function stage(config: ProxyConfig, call: Call): Promise<Answer> {
  const plain = withoutGroup(call);
  const wantsGroup = plain.request.length < call.request.length && (await driverSetsGroup(config, call));
  if (typeof wantsGroup === "string") return noCapabilities(config, wantsGroup);
  return askDriver(config.upstream, wantsGroup ? call : plain);
}
