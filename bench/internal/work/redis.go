package work

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rsock-go/rnet/bench/internal/program"
	"github.com/rsock-go/rnet/bench/internal/stats"
)

// redisClients is redis-benchmark's default.
const redisClients = 50

func (c *Client) proxiedRedis(size int) (stats.Figures, error) {
	return c.redisGets(redisClients, size)
}

func (c *Client) proxiedRedisAlone() (stats.Figures, error) { return c.redisGets(1, smallMessage) }

// redisGets reads one value over kernel TCP from a proxy, which reaches a second
// one over the contender, which reaches Redis over kernel TCP.
func (c *Client) redisGets(clients, size int) (f stats.Figures, err error) {
	defer func() {
		for _, p := range slices.Backward(c.programs) {
			p.Stop()
		}
	}()
	address, err := c.startRedis()
	if err != nil {
		return nil, err
	}
	hop := c.Contender.Proxy
	if address, err = c.startProxy(hop.Flags, hop.Network+"://"+freePort, address); err != nil {
		return nil, err
	}
	if address, err = c.startProxy(hop.Flags, freePort, address); err != nil {
		return nil, err
	}
	value := fmt.Appendf(nil, "$%d\r\n%s\r\n", size, pattern(size))
	set, get := append([]byte("*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n"), value...), []byte("*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n")
	workers := make([]*worker, clients)
	for i := range workers {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return nil, err
		}
		if err := redisCommand(conn, set, []byte("+OK\r\n"))(); err != nil {
			return nil, err
		}
		workers[i] = &worker{op: redisCommand(conn, get, value)}
		if err := c.noteProxyChoice(c.programs[len(c.programs)-1]); err != nil {
			return nil, err
		}
	}
	f, err = c.measureAnswered(size, workers...)
	// The other programs' allocations are not known.
	return slices.DeleteFunc(f, func(figure stats.Figure) bool { return figure.Unit == allocations }), err
}

func redisCommand(conn net.Conn, command, want []byte) func() error {
	reply := make([]byte, len(want))
	return func() error {
		err := exchange(conn, command, reply)
		if err == nil && !bytes.Equal(reply, want) {
			return fmt.Errorf("wrong reply from Redis: %.64q", reply)
		}
		return err
	}
}

const freePort = "127.0.0.1:0"

func (c *Client) start(name string, args ...string) (*program.Program, error) {
	p, err := program.Start(name, args...)
	if err == nil {
		c.programs = append(c.programs, p)
	}
	return p, err
}

// startRedis returns only once the port is known to be this server's.
func (c *Client) startRedis() (address string, err error) {
	ln, err := net.Listen("tcp", freePort) // to Redis, port 0 means none
	if err != nil {
		return "", err
	}
	_ = ln.Close()
	redis, err := c.start("redis-server", "--bind", "127.0.0.1", "--port", strconv.Itoa(ln.Addr().(*net.TCPAddr).Port),
		"--save", "", "--dbfilename", "rnet-bench-none.rdb")
	if err == nil {
		_, err = redis.Await("Ready to accept connections")
	}
	return ln.Addr().String(), err
}

// A proxyEvent is a line of the log of rnet proxy.
type proxyEvent struct{ Address, To string }

func awaitEvent(proxy *program.Program, name string) (event proxyEvent, err error) {
	line, err := proxy.Await(strconv.Quote(name))
	if err != nil {
		return event, err
	}
	return event, json.Unmarshal([]byte(line), &event)
}

func (c *Client) startProxy(flags []string, listen, target string) (address string, err error) {
	proxy, err := c.start(c.Command, slices.Concat(strings.Fields("proxy -json -v"), flags, []string{listen, target})...)
	if err != nil {
		return "", err
	}
	event, err := awaitEvent(proxy, "listening")
	return event.Address, err
}

func (c *Client) noteProxyChoice(proxy *program.Program) error {
	event, err := awaitEvent(proxy, "connected")
	if err == nil && c.Contender.Negotiates {
		c.noteChoice(event.To)
	}
	return err
}

func (c *Client) programsCPU() (total time.Duration, err error) {
	for _, p := range c.programs {
		cpu, failure := p.CPU()
		total, err = total+cpu, errors.Join(err, failure)
	}
	return total, err
}
