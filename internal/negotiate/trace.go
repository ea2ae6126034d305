package negotiate

import (
	"context"
	"net"
	"reflect"
	"sync"
)

// Package net finds httptrace's hooks in a context, under a key and in a struct
// that are internal to the standard library. Reflection reaches them without
// linking crypto/tls into every program, as importing httptrace would.

type keySpy struct {
	context.Context
	saw func(key any)
}

func (s keySpy) Value(key any) any {
	s.saw(key)
	return nil
}

// traceKey learns the key from a dial that fails before it makes a socket.
var traceKey = sync.OnceValue(func() (found any) {
	spy := keySpy{context.Background(), func(key any) {
		if reflect.TypeOf(key).String() == "nettrace.TraceKey" {
			found = key
		}
	}}
	_, _ = new(net.Dialer).DialContext(spy, "", "")
	return found
})

// A connectTrace holds the hooks around each address's dial. Either may be nil.
type connectTrace struct {
	start func(network, addr string)
	done  func(network, addr string, err error)
}

// takeConnectTrace moves those hooks out of ctx, so that they do not see the
// sockets made on the dial's behalf. The hooks of name resolution stay.
func takeConnectTrace(ctx context.Context) (context.Context, connectTrace) {
	var taken connectTrace
	hooks := reflect.Indirect(reflect.ValueOf(ctx.Value(traceKey())))
	if hooks.Kind() != reflect.Struct {
		return ctx, taken
	}
	rest := reflect.New(hooks.Type())
	rest.Elem().Set(hooks)
	takeHook(rest.Elem().FieldByName("ConnectStart"), &taken.start)
	takeHook(rest.Elem().FieldByName("ConnectDone"), &taken.done)
	return context.WithValue(ctx, traceKey(), rest.Interface()), taken
}

func takeHook[F any](field reflect.Value, hook *F) {
	if field.CanSet() {
		*hook, _ = reflect.TypeAssert[F](field)
		field.SetZero()
	}
}

// around reports one address's dial, up to the choice of its transport.
func (t connectTrace) around(network string, addr *net.TCPAddr, reach func() (attempt, error)) (attempt, error) {
	if t.start != nil {
		t.start(network, addr.String())
	}
	reached, err := reach()
	if t.done == nil {
		return reached, err
	}
	done := func(err error) { t.done(network, addr.String(), err) }
	if err != nil {
		done(err)
		return nil, err
	}
	return tracedAttempt{reached, done}, nil
}

type tracedAttempt struct {
	attempt
	done func(error)
}

func (a tracedAttempt) finish(ctx context.Context) (net.Conn, error) {
	conn, err := a.attempt.finish(ctx)
	a.done(err)
	return conn, err
}

func (a tracedAttempt) abandon() {
	a.attempt.abandon()
	a.done(nil)
}
