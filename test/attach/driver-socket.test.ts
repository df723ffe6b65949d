// Each order in which the daemon, the guard and a restarting driver can meet, made to happen.
import { once } from "node:events";
import { lstatSync, readdirSync, renameSync, statSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { expect, it, vi } from "vitest";
import { DriverSocket } from "../../src/adapters/attach/driver-socket.ts";
import { useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";

const beforeExchange = vi.hoisted((): (() => unknown)[] => []);
vi.mock("../../src/platform/native/service.ts", async (original) => {
  const real = await original<typeof import("../../src/platform/native/service.ts")>();
  const exchangeNames = (one: string, other: string) => {
    beforeExchange.shift()?.();
    real.exchangeNames(one, other);
  };
  return { ...real, exchangeNames };
});

const scratch = useScratch();

async function listen(path: string): Promise<number> {
  const server = createServer().listen(path);
  scratch().defer(() => server.close());
  await once(server, "listening");
  return statSync(path).ino;
}

async function setUp() {
  const directory = scratch().dir();
  const socket = new DriverSocket(join(directory, "csi.sock"));
  const next = join(scratch().dir(), "next.sock");
  const [driver, proxy, nextDriver] = await Promise.all([socket.endpoint, socket.proxy, next].map(listen));
  const dialled = () => statSync(socket.endpoint).ino;
  const restartDriver = () => renameSync(next, socket.endpoint);
  return { directory, socket, driver, proxy, nextDriver, dialled, restartDriver };
}

it("takes over and hands back, and the proxy's upstream is the driver throughout", async () => {
  const { directory, socket, driver, proxy, dialled } = await setUp();
  for (let round = 0; round < 2; round++) {
    socket.takeOver();
    expect([dialled(), lstatSync(socket.driver).ino]).toEqual([proxy, driver]);
    expect(socket.handBack("guard", socket.lease as string)).toBe(true);
    expect([dialled(), lstatSync(socket.driver).ino, socket.renew()]).toEqual([driver, driver, false]);
  }
  socket.tidy();
  expect(readdirSync(directory)).toEqual(["csi.sock"]);
});

it("hands nothing back under a lease that has since been renewed", async () => {
  const { socket, proxy, dialled } = await setUp();
  socket.takeOver();
  const lease = socket.lease as string;
  await until("the lease is new", () => socket.renew() && socket.lease !== lease);
  expect([socket.handBack("guard", lease), dialled()]).toEqual([false, proxy]);
});

it("stays attached if the daemon renews between the guard's check and its swap", async () => {
  const { socket, proxy, dialled } = await setUp();
  socket.takeOver();
  beforeExchange.push(() => expect(socket.renew()).toBe(true));
  expect([socket.handBack("guard", socket.lease as string), dialled()]).toEqual([false, proxy]);
});

it("ends at the driver when two hand back at once", async () => {
  const { socket, driver, dialled } = await setUp();
  socket.takeOver();
  const lease = socket.lease as string;
  beforeExchange.push(() => socket.handBack("detach", lease));
  socket.handBack("guard", lease);
  expect(dialled()).toBe(driver);
});

it("keeps the socket of a driver that restarts during a hand-back", async () => {
  const { socket, nextDriver, dialled, restartDriver } = await setUp();
  socket.takeOver();
  beforeExchange.push(restartDriver);
  socket.handBack("guard", socket.lease as string);
  expect(dialled()).toBe(nextDriver);
});

it("serves the new socket of a driver that restarts during a take-over", async () => {
  const { socket, proxy, nextDriver, dialled, restartDriver } = await setUp();
  beforeExchange.push(restartDriver);
  socket.takeOver();
  expect([dialled(), lstatSync(socket.driver).ino]).toEqual([proxy, nextDriver]);
});
