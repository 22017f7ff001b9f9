// Command load is the upstream and the client of the proxy's benchmarks.
//
// "serve" runs the upstream. Every other mode prints its measurements as a JSON list of numbers.
package main

import (
	"bufio"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	random "math/rand"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

var (
	target   = flag.String("target", "", "the upstream's host:port")
	proxy    = flag.String("proxy", "", "the proxy's host:port, or nothing to connect directly")
	pem      = flag.String("pem", "", "the roots to trust, or for serve the certificate and key")
	token    = flag.String("token", "", "the bearer token to send, or for serve to require")
	duration = flag.Duration("for", time.Second, "how long to measure")
	count    = flag.Int("count", 1, "connections, or arrivals a second")

	roots   = x509.NewCertPool()
	mutex   sync.Mutex
	results []float64
)

const eventEvery = 100 * time.Millisecond

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func record(value float64) {
	mutex.Lock()
	defer mutex.Unlock()
	results = append(results, value)
}

func serve() {
	chunk := make([]byte, 64<<10)
	must(rand.Read(chunk))
	handler := func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+*token {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		var err error
		switch r.URL.Path {
		case "/endless":
			for err == nil {
				_, err = w.Write(chunk)
			}
		case "/times":
			w.Header().Set("Content-Type", "text/event-stream")
			for wait := time.Duration(random.Int63n(int64(eventEvery))); err == nil; wait = eventEvery {
				w.(http.Flusher).Flush()
				time.Sleep(wait)
				_, err = fmt.Fprintf(w, "data: %d\n\n", time.Now().UnixNano())
			}
		default:
			w.Header().Set("Content-Type", "application/octet-stream")
			w.Write(chunk[:1024])
		}
	}
	listener := must(net.Listen("tcp", *target))
	fmt.Println("ready")
	server := http.Server{Handler: http.HandlerFunc(handler), ErrorLog: log.New(io.Discard, "", 0)}
	log.Fatal(server.ServeTLS(listener, *pem, *pem))
}

type connection struct {
	net.Conn
	reader *bufio.Reader
}

// dial makes a full TLS handshake every time, with the key exchange that every side has.
func dial() connection {
	host, port, _ := net.SplitHostPort(*target)
	var socket net.Conn
	if *proxy == "" {
		socket = must(net.Dial("tcp", "127.0.0.1:"+port))
	} else {
		socket = must(net.Dial("tcp", *proxy))
		must(fmt.Fprintf(socket, "CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", *target))
		answer := must(http.ReadResponse(bufio.NewReader(socket), &http.Request{Method: "CONNECT"}))
		if answer.StatusCode != http.StatusOK {
			log.Fatal("CONNECT: ", answer.Status)
		}
	}
	config := tls.Config{ServerName: host, RootCAs: roots, CurvePreferences: []tls.CurveID{tls.X25519}}
	secured := tls.Client(socket, &config)
	return connection{secured, bufio.NewReaderSize(secured, 64<<10)}
}

func (c connection) get(path string) io.Reader {
	must(fmt.Fprintf(c, "GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: load\r\nAccept: */*\r\n"+
		"Authorization: Bearer %s\r\n\r\n", path, *target, *token))
	answer := must(http.ReadResponse(c.reader, nil))
	if answer.StatusCode != http.StatusOK {
		log.Fatal(path, ": ", answer.Status)
	}
	return answer.Body
}

func (c connection) call() connection {
	must(io.Copy(io.Discard, c.get("/small")))
	return c
}

func each[T any](items []T, work func(T)) {
	var group sync.WaitGroup
	for _, item := range items {
		group.Add(1)
		go func() { defer group.Done(); work(item) }()
	}
	group.Wait()
}

func warm(number int) (connections []connection) {
	for range number {
		connections = append(connections, dial().call())
	}
	return
}

// atRate starts work at random times that average the rate, and records each one's milliseconds.
func atRate(work func()) {
	var group sync.WaitGroup
	gaps, due := random.New(random.NewSource(0)), time.Now()
	for range max(int(duration.Seconds()*float64(*count)), 1) {
		due = due.Add(time.Duration(gaps.ExpFloat64() / float64(*count) * float64(time.Second)))
		time.Sleep(time.Until(due))
		group.Add(1)
		go func(began time.Time) {
			defer group.Done()
			work()
			record(time.Since(began).Seconds() * 1000)
		}(time.Now())
	}
	group.Wait()
}

func main() {
	flag.Parse()
	if flag.Arg(0) == "serve" {
		serve()
	}
	roots.AppendCertsFromPEM(must(os.ReadFile(*pem)))
	switch flag.Arg(0) {
	case "rate": // each connection's requests a second
		connections := warm(*count)
		began := time.Now()
		each(connections, func(c connection) {
			done := 0.0
			for ; time.Since(began) < *duration; done++ {
				c.call()
			}
			record(done / time.Since(began).Seconds())
		})
	case "requests":
		idle := make(chan connection, 8)
		for _, c := range warm(cap(idle)) {
			idle <- c
		}
		atRate(func() { idle <- (<-idle).call() })
	case "connections":
		warm(1)
		atRate(func() { dial().call().Close() })
	case "download": // MiB a second
		body, buffer, size := dial().get("/endless"), make([]byte, 256<<10), 0
		began := time.Now()
		for time.Since(began) < *duration {
			size += must(body.Read(buffer))
		}
		record(float64(size) / (1 << 20) / time.Since(began).Seconds())
	case "events": // each event's delay in milliseconds
		var streams []*bufio.Reader
		for range *count {
			streams = append(streams, bufio.NewReader(dial().get("/times")))
		}
		began := time.Now().Add(2 * eventEvery) // older events waited for their reader
		each(streams, func(stream *bufio.Reader) {
			for time.Since(began) < *duration {
				if text, found := strings.CutPrefix(must(stream.ReadString('\n')), "data: "); found {
					sent := time.Unix(0, must(strconv.ParseInt(strings.TrimSpace(text), 10, 64)))
					if sent.After(began) {
						record(time.Since(sent).Seconds() * 1000)
					}
				}
			}
		})
	default:
		log.Fatal("unknown mode")
	}
	if err := json.NewEncoder(os.Stdout).Encode(results); err != nil {
		log.Fatal(err)
	}
}
