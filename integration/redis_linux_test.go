package integration

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// serveRedis answers each command with the number of its connection, but refuses HELLO
// as an old server does. It yields the connections.
func serveRedis(t *testing.T, ln net.Listener) <-chan net.Conn {
	accepted := make(chan net.Conn, 16)
	var serving sync.WaitGroup
	serving.Go(func() {
		for number := 1; number <= cap(accepted); number++ {
			conn, err := ln.Accept()
			if err != nil {
				return
			}
			accepted <- conn
			serving.Go(func() {
				defer conn.Close()
				answerRedis(conn, number)
			})
		}
	})
	t.Cleanup(func() {
		_ = ln.Close()
		serving.Wait()
	})
	return accepted
}

func answerRedis(conn net.Conn, number int) {
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		count, _ := strconv.Atoi(strings.TrimPrefix(lines.Text(), "*"))
		reply := fmt.Sprintf(":%d\r\n", number)
		for range 2 * count { // a length and a word for each
			if lines.Scan(); lines.Text() == "hello" {
				reply = "-ERR unknown command\r\n"
			}
		}
		_, _ = io.WriteString(conn, reply)
	}
}

// go-redis looks at a pooled connection through syscall.Conn before each use. With no
// retries, a dead one that it hands out fails the command.
func TestRedisPoolTellsDeadConnectionsFromHealthyOnes(t *testing.T) {
	t.Setenv("RNET_TRANSPORTS", "shm,tcp")
	for name, spoil := range map[string]func(net.Conn) error{
		"closed":      net.Conn.Close,
		"half-closed": func(conn net.Conn) error { return conn.(interface{ CloseWrite() error }).CloseWrite() },
		"stray bytes": func(conn net.Conn) error {
			_, err := io.WriteString(conn, "-ERR idle for too long\r\n")
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			ln, err := rnet.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			accepted := serveRedis(t, ln)
			var dialed net.Conn
			client := redis.NewClient(&redis.Options{
				Addr: ln.Addr().String(), Protocol: 2, DisableIdentity: true, PoolSize: 1, MaxRetries: -1,
				DialTimeout: testbed.Patience, ReadTimeout: testbed.Patience,
				Dialer: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
					dialed, err = (&rnet.Dialer{NegotiationTimeout: testbed.Patience}).DialContext(ctx, network, address)
					return dialed, err
				},
			})
			defer client.Close()
			use := func(number int64) {
				for range 100 {
					got, err := client.Incr(t.Context(), "connection").Result()
					require.NoError(t, err)
					require.Equal(t, number, got, "the connection that served")
				}
			}

			for number := range int64(3) {
				use(number + 1)
				before, _ := rnet.StatsOf(dialed)
				use(number + 1)
				after, _ := rnet.StatsOf(dialed)
				assert.Equal(t, "shm", after.Carrier)
				assert.Equal(t, before.TCPBytesSent, after.TCPBytesSent, "sent over TCP")
				assert.Equal(t, before.TCPBytesReceived, after.TCPBytesReceived, "received over TCP")
				require.NoError(t, spoil(testbed.Await(t, accepted)))
			}
		})
	}
}
