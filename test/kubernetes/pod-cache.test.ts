import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, it } from "vitest";
import { connectCluster } from "../../src/platform/kubernetes/cluster.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { startApiServer } from "./api-server.ts";

const scratch = useScratch();
const patient = () => AbortSignal.timeout(60_000);
const withEnv = (bytes) => ({
  containers: [{ name: "main", env: [{ name: "A", value: "x".repeat(bytes) }] }],
});

async function setUp() {
  const api = await startApiServer(scratch());
  const rotateToken = (token) => {
    api.users = { [token]: "someone" };
    writeFileSync(join(api.directory, "token"), token);
  };
  rotateToken("first");
  const kubernetes = { kubeconfig: api.kubeconfig({ tokenFile: "token" }), nodeName: "node-one" };
  const warnings = [];
  const log = { warn: (message) => warnings.push(message) };
  const cluster = connectCluster({ kubeletDir: scratch().dir(), kubernetes }, log);
  scratch().defer(() => cluster.close());
  const { pods } = cluster;
  const untilCached = ({ uid }) =>
    until("the pod is cached", () => pods.cached().find((pod) => pod.uid === uid));
  const follow = async () => {
    pods.follow();
    await until("it watches", () => api.watchCount() === 1);
  };
  return { api, pods, warnings, follow, untilCached, rotateToken };
}

describeWith([program("openssl")], "the cache of pods", () => {
  describe.concurrent("with a list and a watch", () => {
    it("hears of new, deleted and finished pods, and asks for none", async ({ expect }) => {
      const { api, pods, follow, untilCached } = await setUp();
      const old = api.addPod();
      api.addPod({}, "default", { phase: "Succeeded" });
      api.addPod({ nodeName: "node-two" });
      await follow();
      const volumes = [
        { name: "tmp", emptyDir: { sizeLimit: "1Gi" } },
        { name: "key", secret: {} },
      ];
      const young = api.addPod({ volumes, ...withEnv(100) }, "shop", { startTime: "2026-01-01T00:00:00Z" });
      await untilCached(young);
      expect(await pods.read(young, patient())).toEqual({
        ...young,
        startTime: Date.UTC(2026, 0),
        spec: { volumes: [volumes[0]], initContainers: [], containers: [{ name: "main" }] },
      });
      api.deletePod(old);
      api.changePod(young, { status: { phase: "Failed" } });
      await until("both are gone", () => pods.cached().length === 0);
      expect(api.lists()).toHaveLength(1);
    });

    it("goes on from its last version after a dropped connection, with a rotated token", async ({
      expect,
    }) => {
      const { api, follow, untilCached, rotateToken } = await setUp();
      await follow();
      await untilCached(api.addPod());
      rotateToken("second");
      api.dropWatches();
      await untilCached(api.addPod());
      expect(api.lists()).toHaveLength(1);
      expect(api.requests.findLast(({ url }) => url.includes("watch=")).url).toContain("resourceVersion=v1&");
    });

    it("lists again once its version has expired, and drops what went meanwhile", async ({ expect }) => {
      const { api, pods, follow, untilCached } = await setUp();
      const old = api.addPod();
      await follow();
      api.dropWatches();
      api.deletePod(old);
      const young = api.addPod();
      api.expireVersions();
      await untilCached(young);
      expect(pods.cached().map(({ uid }) => uid)).toEqual([young.uid]);
      expect(api.lists().map(({ url }) => url.includes("resourceVersion"))).toEqual([true, false]);
    });

    it("asks for a pod that a silent watch has not brought, and then watches anew", async ({ expect }) => {
      const { api, pods, follow, untilCached } = await setUp();
      await follow();
      api.silenceWatches();
      const { uid, name } = api.addPod();
      expect((await pods.read({ uid }, patient())).name).toBe(name);
      await untilCached(api.addPod());
    });

    it("does not wait out a list that hangs, once the server answers again", async ({ expect }) => {
      const { api, pods } = await setUp();
      api.fault = () => 0;
      pods.follow();
      await until("the list is overdue", () => api.lists().length > 0 && pods.problem);
      api.fault = () => undefined;
      const { uid, name } = api.addPod();
      expect([(await pods.read({ uid }, patient())).name, pods.problem]).toEqual([name, undefined]);
    });

    it("reads pods where it may not watch, and says so", async ({ expect }) => {
      const { api, pods, warnings } = await setUp();
      api.fault = (url) => (url.includes("watch=") ? 403 : undefined);
      pods.follow();
      await until("it warns", () => warnings.length > 0);
      const { uid, name } = api.addPod();
      expect([(await pods.read({ uid }, patient())).name, pods.problem]).toEqual([name, undefined]);
    });

    it("keeps its watch when a probe is only slow, which is a problem until the watch speaks", async ({
      expect,
    }) => {
      const { api, pods, follow, untilCached } = await setUp();
      await follow();
      api.fault = () => 0;
      await expect(pods.probe(AbortSignal.timeout(100))).rejects.toThrow("did not answer");
      await until("it knows", () => pods.problem);
      await untilCached(api.addPod());
      expect([pods.problem, api.watchCount(), api.lists().length]).toEqual([undefined, 1, 1]);
    });

    it("finds out by itself that it has lost its permission, and that it has it again", async ({
      expect,
    }) => {
      const { api, pods, follow } = await setUp();
      await follow();
      api.fault = () => 403;
      expect((await until("it knows", () => pods.problem)).message).toContain("answered 403");
      api.fault = () => undefined;
      await until("it watches again", () => !pods.problem && api.watchCount() === 1);
    });
  });

  describe.concurrent("with a list alone", () => {
    it("waits as long as a throttling server asks", async ({ expect }) => {
      const { api, pods } = await setUp();
      const times = [];
      api.fault = () => (times.push(performance.now()) < 3 ? 429 : undefined);
      api.addPod();
      expect(await pods.all(patient())).toHaveLength(1);
      expect(times[2] - times[0]).toBeGreaterThan(1900);
    });

    it("takes smaller pages where pods are huge, and starts over when a page's token expires", async ({
      expect,
    }) => {
      const { api, pods } = await setUp();
      for (let count = 0; count < 40; count++) api.addPod(withEnv(500_000));
      let pages = 0;
      api.fault = (url) => (url.includes("continue=") && ++pages === 1 ? 410 : undefined);
      expect([(await pods.all(patient())).length, pages]).toEqual([40, 3]);
    });
  });
});
