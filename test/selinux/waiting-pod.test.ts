import { describe, expect, it } from "vitest";
import { connectCluster } from "../../src/platform/kubernetes/cluster.ts";
import {
  findWaitingPod,
  isUnconfined,
  mountLabelOf,
  subPathsOf,
} from "../../src/platform/kubernetes/waiting-pod.ts";
import { startApiServer } from "../kubernetes/api-server.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";

const scratch = useScratch();

async function setUp() {
  const api = await startApiServer(scratch());
  const kubernetes = { kubeconfig: api.kubeconfig(), nodeName: "node-one" };
  const cluster = connectCluster({ kubeletDir: scratch().dir(), kubernetes }, { warn() {} });
  scratch().defer(() => cluster.close());
  return {
    api,
    async follow(): Promise<void> {
      cluster.pods.follow();
      await until("it watches", () => api.watchCount() === 1);
    },
    find: (handle: string, driver?: string) =>
      findWaitingPod(cluster, handle, AbortSignal.timeout(60_000), driver),
    addVolume(name: string, csi = { driver: "disk", volumeHandle: `handle-${name}` }): void {
      api.addClaim(name, { volumeName: `pv-${name}` });
      api.objects.set(`/api/v1/persistentvolumes/pv-${name}`, { spec: { csi } });
    },
    addPod: (claims: string[], status = {}) =>
      api.addPod(
        {
          volumes: claims.map((claimName) => ({
            name: `v-${claimName}`,
            persistentVolumeClaim: { claimName },
          })),
        },
        "default",
        status,
      ),
  };
}

describeWith([program("openssl")], "the pod that a volume is staged for", () => {
  it("is the newest with a claim on it, and not one that is being deleted", async () => {
    const { api, find, addVolume, addPod } = await setUp();
    for (const name of ["a", "b"]) addVolume(name);
    addVolume("same-handle", { driver: "other", volumeHandle: "handle-a" });
    addPod(["a"], { startTime: "2024-01-01T00:00:00Z" });
    const waiting = addPod(["missing", "b", "a"], { startTime: "2024-01-02T00:00:00Z" });
    const deleted = addPod(["a"]);
    api.changePod(deleted, { metadata: { ...deleted, deletionTimestamp: "2024-01-03T00:00:00Z" } });
    addPod(["same-handle"]);

    expect(await find("handle-a", "disk")).toMatchObject({
      pod: { uid: waiting.uid },
      volumeName: "pv-a",
      volumes: [{ name: "v-a" }],
    });
    expect(await find("nobody's")).toBeUndefined();
  });

  it("costs two requests each when 110 pods start at once", async () => {
    const { api, find, follow, addVolume, addPod } = await setUp();
    const names = Array.from({ length: 110 }, (_, index) => `claim-${index}`);
    for (const name of names) addVolume(name);
    const uids = names.map((name) => addPod([name]).uid);
    await follow();

    const found = await Promise.all(names.map((name) => find(`handle-${name}`)));
    expect(found.map(({ pod }) => pod.uid)).toEqual(uids);
    expect(api.requests.filter(({ url }) => url.includes("persistentvolume"))).toHaveLength(220);
    expect(api.lists()).toHaveLength(1);
  });

  it("is found before the watch tells of it, and after a read has failed", async () => {
    const { api, find, follow, addVolume, addPod } = await setUp();
    await follow();
    api.silenceWatches();
    addVolume("a");
    const { uid } = addPod(["a"]);
    api.fault = (url) => (url.includes("persistentvolumes/") ? 500 : undefined);
    await expect(find("handle-a")).rejects.toThrow("answered 500");
    api.fault = () => undefined;
    expect((await find("handle-a")).pod.uid).toBe(uid);
  });
});

describe("the label that a mount needs for a pod", () => {
  const volumes = [{ name: "data" }];
  const at = (level: string) => ({ seLinuxOptions: { level } });
  const user = (securityContext = {}, mount = {}) => ({
    securityContext,
    volumeMounts: [{ name: "data", ...mount }],
  });
  const bystander = { securityContext: at("s0:c9") };

  it.each([
    ["a level", at("s0:c1"), [user()], "s0:c1", false],
    ["a subPath", at("s0:c1"), [user({}, { subPath: "x" })], "s0:c1", false],
    ["a container's own level", at("s0:c1"), [user(at("s0:c2"))], "s0:c2", false],
    ["another level that does not mount it", at("s0:c1"), [user(), bystander], "s0:c1", false],
    ["a privileged container beside it", at("s0:c1"), [user({ privileged: true }), user()], "s0:c1", false],
    ["no level", {}, [user()], undefined, false],
    ["levels that differ", at("s0:c1"), [user(), user(at("s0:c2"))], undefined, false],
    [
      "a container's options with no level",
      at("s0:c1"),
      [user({ seLinuxOptions: { type: "t" } })],
      undefined,
      false,
    ],
    [
      "the policy Recursive",
      { ...at("s0:c1"), seLinuxChangePolicy: "Recursive" },
      [user()],
      undefined,
      false,
    ],
    ["spc_t", { seLinuxOptions: { type: "spc_t", level: "s0" } }, [user()], undefined, true],
    ["only privileged containers", at("s0:c1"), [user({ privileged: true }), bystander], undefined, true],
  ])("with %s", async (_, securityContext, containers, level, unconfined) => {
    const pod = { spec: { securityContext, containers, volumes } };
    const label = await mountLabelOf(pod, volumes);
    expect([label?.split(":").slice(3).join(":"), isUnconfined(pod)]).toEqual([level, unconfined]);
  });

  it("comes with the subPaths of that volume alone", () => {
    const containers = [user({}, { subPath: "a/b" }), user({}, { name: "other", subPath: "c" }), user()];
    expect(subPathsOf({ spec: { containers } }, volumes)).toEqual(["a/b"]);
  });
});
